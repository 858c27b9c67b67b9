"""Renders a conversation as the prompt that the model was trained on.

A message must not be able to forge a special token. So a *wedge*, a random string, is put inside
each one that the caller's text spells out. The special tokens that are still whole after rendering
are the template's own. The text between them is encoded as plain text, without its wedges.
"""

import json
import re
import secrets
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, islice, pairwise, takewhile, zip_longest
from typing import TYPE_CHECKING, Any

from dunnock.errors import BadModel, InvalidRequest
from dunnock.formats.checkpoint import Checkpoint, GgufCheckpoint
from dunnock.formats.gguf_header import TEMPLATE
from dunnock.formats.pictures import read_pictures
from dunnock.text.chat.dialect import MARKERS, dialect_of, with_tools_as_text
from dunnock.text.chat.harmony_prompt import for_harmony, render_harmony
from dunnock.text.chat.image_parts import GivenImage, check_text_size, take_images
from dunnock.text.chat.image_placing import between_images, with_markers
from dunnock.text.chat.image_prompt import IMAGE_MARKERS, Crop, Sight, expanded
from dunnock.text.chat.messages import read_messages
from dunnock.text.chat.reply import Thinking
from dunnock.text.chat.reshaping import reshaped, sample, with_short_ids
from dunnock.text.json_data import map_strings, plain
from dunnock.text.tokenizer.tokenizer import Tokenizer
from dunnock.text.tokenizer.turns import CHATML
from dunnock.text.tokenizer.vocabulary import Json

if TYPE_CHECKING:
    from dunnock.text.jinja.sandbox import Template

Messages = Sequence[Mapping[str, Any]]

_RESERVED = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")
_UNKNOWN_FORMAT = (
    "{{ raise_exception('this GGUF has no chat template, and its format cannot be told from what "
    "Ollama keeps; give one as chat_template in the config file, or send a raw prompt') }}"
)
_SAMPLE_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}


class ChatTemplate:
    """The model's own Jinja template, or ChatML. It is compiled on first use, and thread-safe.

    `stop` has the strings that end a turn where the vocabulary has no token for that.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        model_name: str,
        source: str = "",
        opening: Messages = (),
        sight: Callable[[], Sight] | None = None,
    ) -> None:
        """`source` takes the place of the tokenizer's templates. `opening` starts each
        conversation, though a system message there yields to the conversation's own. `sight` is
        called for a conversation with images, and raises if the model cannot see.
        """
        self.tokenizer, self.opening, self._sight = tokenizer, opening, sight
        self._own_source = source
        self._templates = {"default": source} if source else tokenizer._templates
        self.roles = tokenizer._roles  # "eos_token" and the like
        self._model_name = model_name
        self._compiled: dict[str, Template] = {}
        self._shapes: dict[tuple[str, str], bool] = {}  # by source and shape: whether it is taken
        markers = tokenizer._markers
        self._longest = max(map(len, markers), default=0)
        self._markers = sorted(markers)
        self._initials = {marker[0] for marker in markers if re.match(r"[^\w\s]", marker)}
        unflagged = [tokenizer._pieces[token] for token in tokenizer._added - tokenizer._special]
        self._tags = [piece for piece in unflagged if piece and piece in MARKERS]
        self._image_tags = [piece for piece in IMAGE_MARKERS if piece in unflagged]
        is_chatml = self._templates["default"] == CHATML
        self.stop = ("<|im_end|>",) if is_chatml and "<|im_end|>" not in markers else ()

    def changed(self, source: str | None, system: str | None) -> "ChatTemplate":
        """A copy with another template or system message. None keeps the present one."""
        opening = self.opening
        if system is not None:
            opening = _opening(system, [each for each in opening if each.get("role") != "system"])
        source = source or self._own_source
        return ChatTemplate(self.tokenizer, self._model_name, source, opening, self._sight)

    def source(self, *, has_tools: bool) -> str:
        templates = self._templates
        # If we cannot parse the calls of its format, tools go into the messages instead.
        is_usable = has_tools and dialect_of(templates.get("tool_use", "")).takes_tools
        return templates["tool_use" if is_usable else "default"]

    def render(
        self,
        messages: Messages,
        *,
        tools: Messages | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        """The prompt as text, in which a message can imitate the template's special tokens."""
        messages, images = take_images(messages, _new_wedge)
        source, given = self._read(messages, tools, chat_template_kwargs)
        text = self._render(source, given, add_generation_prompt)
        return with_markers(text, images, self._see().markup) if images else text

    def encode(
        self,
        messages: Messages,
        *,
        tools: Messages | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The prompt as tokens. Only the template's own special tokens become special tokens.

        With images, it is an `ImagePrompt`.
        """
        messages, images = take_images(messages, _new_wedge)
        check_text_size([messages, tools, chat_template_kwargs])
        source, given = self._read(messages, tools, chat_template_kwargs)
        wedge = _new_wedge()
        given = map_strings(given, lambda text: self._wedged(text, wedge))
        for message in given["messages"] if self._tags else ():
            if message["role"] not in ("assistant", "system", "developer"):
                message["content"] = map_strings(
                    message["content"], lambda text: _split_tags(text, self._tags, wedge)
                )
        if self._image_tags:
            given = map_strings(given, lambda text: _split_inside(text, self._image_tags, wedge))
        end = ""
        if continue_final_message:
            end = _mark_end(given["messages"][-1], dialect_of(source).is_harmony)
        text = partial(self._text, source, add_generation_prompt and not end, wedge, end)
        if images:
            return self._with_images(text, given, images, wedge)
        return self._begun(self._encode(text(given), wedge))

    def encode_turns(
        self, source: str, turns: Mapping[str, str], options: Mapping[str, Any]
    ) -> list[int]:
        """Render `source` with one message for each role in `turns`, and tokenize it."""
        wedge = _new_wedge()
        messages = [{"role": r, "content": self._wedged(text, wedge)} for r, text in turns.items()]
        given = {"tools": None, **options, "messages": messages}
        text = self._text(source, bool(options.get("add_generation_prompt")), wedge, "", given)
        return self._encode(text, wedge)

    def _begun(self, ids: list[int]) -> list[int]:
        before = self.tokenizer._before
        return ids if ids[: len(before)] == before else before + ids

    def _see(self) -> Sight:
        if self._sight is None:
            why = "images need the cpu, torch or reference backend (--backend cpu)"
            raise InvalidRequest(why, param="messages")
        return self._sight()

    def _with_images(
        self,
        text_of: Callable[[Json], str],
        given: Json,
        images: list[GivenImage],
        wedge: str,
    ) -> list[int]:
        sight = self._see()
        markup, token_of = sight.markup, self.tokenizer._encoder.token_of
        texts, images = between_images(text_of, given, images, markup)
        pictures = read_pictures([(image.name, image.source) for image in images])
        crops: list[Crop] = []
        for index, (picture, image) in enumerate(zip(pictures, images, strict=True)):
            pieces = sight.pieces(picture, is_low=image.is_low)
            crops += [piece for piece in pieces if isinstance(piece, Crop)]
            texts[index] += "".join(p if isinstance(p, str) else markup.marker for p in pieces)
        ids = self._begun(self._encode("".join(texts), wedge))
        if (marker := token_of(markup.marker)) is None or ids.count(marker) != len(crops):
            why = f"{self._model_name} has no token {markup.marker}, so this mmproj is not its own"
            raise InvalidRequest(why, param="messages")
        placeholder = token_of(markup.placeholder) or 0  # Gemma 3's GGUF may end before it
        return expanded(ids, marker, placeholder * (placeholder < self.tokenizer._rows), crops)

    def _text(
        self, source: str, add_generation_prompt: bool, wedge: str, end: str, given: Json
    ) -> str:
        """The rendered text with its wedges, up to `end` if that is given."""
        text = self._render_wedged(source, given, add_generation_prompt, wedge)
        # By deleting text, a template can form a special token that no string spelled out. A wedge
        # after every character that starts one prevents that, but also hides tags such as </think>
        # from the template. So that rendering is used only if its special tokens differ.
        guarded = map_strings(given, lambda each: self._guarded(each, wedge))
        if guarded != given:
            safe = self._render_wedged(source, guarded, add_generation_prompt, wedge)
            find = self.tokenizer._marker_pattern.findall
            text = text if find(text) == find(safe) else safe
        if end:
            text, found, _ = text.replace(json.dumps(end)[1:-1], end).rpartition(end)
            if not found:
                why = "the chat template leaves out the final message, so it cannot be continued"
                raise InvalidRequest(why, param="continue_final_message")
            text = _without_empty_thought(text, dialect_of(source).thinking)
        return text

    def _read(self, messages: object, tools: object, kwargs: object) -> tuple[str, Json]:
        """The template for this request, and the variables that come from the caller."""
        tools = plain(tools, "tools")
        if tools is not None and not (
            isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
        ):
            raise InvalidRequest("tools must be a list of objects", param="tools")
        param = "chat_template_kwargs"
        given = plain({} if kwargs is None else kwargs, param)
        if not isinstance(given, dict) or not all(isinstance(name, str) for name in given):
            raise InvalidRequest(f"{param} must map names to values", param=param)
        for name in (*_RESERVED, "chat_template"):
            if name in given:
                raise InvalidRequest(f"{param} cannot set {name}", param=param)
        source = self.source(has_tools=bool(tools))
        given["tools"] = tools or None
        dialect, conversation = dialect_of(source), read_messages(messages, source)
        if self.opening:
            conversation = _opened(read_messages(self.opening, source), conversation)
        if dialect.switch and "enable_thinking" in given:
            given.setdefault(dialect.switch, given["enable_thinking"])
        if dialect.calls.short_ids:
            conversation = with_short_ids(conversation)
        given["messages"] = conversation
        if dialect.is_harmony:
            given = for_harmony(given)
        given["messages"] = reshaped(given["messages"], partial(self._takes, source))
        return source, given

    def _takes(self, source: str, shape: str) -> bool:
        """Whether the template renders all of a conversation of this shape."""
        if (source, shape) not in self._shapes:
            messages, words = sample(shape)
            # Given tools, Llama's template takes the first message for a user's and drops its call.
            tools = [_SAMPLE_TOOL] if shape.startswith("c") else None
            try:
                text = self._render(source, {"messages": messages, "tools": tools}, True)
            except InvalidRequest:
                text = ""
            self._shapes[source, shape] = all(word in text for word in words)
        return self._shapes[source, shape]

    def _render(self, source: str, given: Json, add_generation_prompt: bool) -> str:
        if source not in self._compiled:
            from dunnock.text.jinja.sandbox import Template  # Jinja is slow to import

            try:
                self._compiled[source] = Template(source)
            except BadModel as error:
                raise BadModel(f"{self._model_name}: {error}") from None
        dialect, render = dialect_of(source), self._compiled[source].render
        own = {"documents": None, "add_generation_prompt": bool(add_generation_prompt)}
        variables = {**self.tokenizer._roles, **own, **with_tools_as_text(given, dialect)}
        return render_harmony(render, variables) if dialect.is_harmony else render(variables)

    def _render_wedged(
        self, source: str, given: Json, add_generation_prompt: bool, wedge: str
    ) -> str:
        try:
            text = self._render(source, given, add_generation_prompt)
        except InvalidRequest as error:
            raise InvalidRequest(str(error).replace(wedge, ""), param=error.param) from None
        return text.replace(json.dumps(wedge)[1:-1], wedge)

    def _guarded(self, text: str, wedge: str) -> str:
        for first in self._initials:
            # Two wedges in a row would split the text, so none is added beside another.
            text = text.replace(first + wedge, first).replace(first, first + wedge)
        return text

    def _wedged(self, text: str, wedge: str) -> str:
        pattern = self.tokenizer._marker_pattern
        cuts = []
        position = 0
        while match := pattern.search(text, position):  # not finditer: matches may overlap
            position = match.start() + 1
            cuts.append(position)
        # The start of a special token could be completed by the next string that is rendered.
        end = len(text.rstrip())
        starts = range(max(0, end - self._longest), end)
        cuts += [start + 1 for start in starts if self._begins_marker(text[start:end])]
        edges = [0, *sorted(set(cuts)), len(text)]
        return wedge.join(text[start:stop] for start, stop in pairwise(edges))

    def _begins_marker(self, text: str) -> bool:
        index = bisect_right(self._markers, text)
        return index < len(self._markers) and self._markers[index].startswith(text)

    def _encode(self, text: str, wedge: str) -> list[int]:
        tokenizer = self.tokenizer
        parts = tokenizer._marker_pattern.split(text)
        markers = [tokenizer._markers[marker] for marker in parts[1::2]]
        ids = tokenizer.encode(text.replace(wedge, ""), add_special=False)
        own = [marker["id"] for marker in markers if marker["id"] in tokenizer._control]
        if wedge not in text and [token for token in ids if token in tokenizer._control] == own:
            return ids
        stretches = [
            [piece.replace(wedge, "") for piece in part.split(2 * wedge)] for part in parts[::2]
        ]
        for index, marker in enumerate(markers):
            if marker["lstrip"]:
                stretches[index][-1] = stretches[index][-1].rstrip()
            if marker["rstrip"]:
                stretches[index + 1][0] = stretches[index + 1][0].lstrip()
        pieces = [piece for stretch in stretches for piece in stretch]
        encoded = map(tokenizer._as_text, tokenizer._encoder.encode_between(pieces))
        ids = []
        for stretch, closing in zip_longest(stretches, markers):
            ids += chain.from_iterable(islice(encoded, len(stretch)))
            ids += [closing["id"]] if closing else []
        return ids


def _split_inside(text: str, tags: list[str], wedge: str) -> str:
    """Mark tags such as <think> with a double wedge, so that their halves are encoded apart."""
    for tag in tags:
        text = text.replace(tag, tag[0] + 2 * wedge + tag[1:])
    return text


def _split_tags(text: str, tags: list[str], wedge: str) -> str:
    """Like `_split_inside`, also for a tag that the next string could complete."""
    text = _split_inside(text, tags, wedge)
    is_begun = any(text.endswith(tag[:n]) for tag in tags for n in range(1, len(tag)))
    return text + 2 * wedge if is_begun else text


def _opening(system: str, messages: Messages) -> Messages:
    return [{"role": "system", "content": system}, *messages] if system else messages


def _opened(opening: list[Json], conversation: list[Json]) -> list[Json]:
    own = list(takewhile(lambda each: each["role"] in ("system", "developer"), conversation))
    opening = [each for each in opening if not (own and each["role"] == "system")]
    return own + opening + conversation[len(own) :]


def _mark_end(message: Json, is_harmony: bool) -> str:
    """Put a random mark after a message's text, or harmony's unfinished reasoning. Return it."""
    if message.get("tool_calls"):
        why = "continue_final_message needs a last message with no tool calls"
        raise InvalidRequest(why, param="continue_final_message")
    mark, content = _new_wedge(), message["content"]
    if is_harmony and not content and "thinking" in message:
        message["thinking"] += mark
    elif isinstance(content, str):
        message["content"] += mark
    else:
        content[-1]["text"] += mark
    return mark


def _without_empty_thought(text: str, thinking: Thinking | None) -> str:
    """Qwen's templates put an empty block before a last message, even one that opens its own."""
    if thinking is None:
        return text
    before, opener, thought = text.rpartition(thinking.opener)
    start, _, block = before.rpartition(thinking.opener)
    return start + opener + thought if block.strip() == thinking.closer else text


def _new_wedge() -> str:
    """Random, so that no input holds it, and caseless, so that Jinja's filters leave it alone."""
    return "".join(chr(0x20000 + secrets.randbelow(0xA000)) for _ in range(5))


def read_chat_template(
    checkpoint: Checkpoint, tokenizer: Tokenizer, sight: Callable[[], Sight] | None = None
) -> ChatTemplate:
    """The chat template of the checkpoint that `tokenizer` was read from."""
    if not (isinstance(checkpoint, GgufCheckpoint) and (ollama := checkpoint.ollama)):
        return ChatTemplate(tokenizer, checkpoint.name, sight=sight)
    source = "" if checkpoint.metadata.get(TEMPLATE) else _UNKNOWN_FORMAT
    opening = _opening(ollama.system, ollama.messages)
    return ChatTemplate(tokenizer, checkpoint.name, source, opening, sight)
