"""`dunnock run`"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from dunnock.cli.asking import ConstraintFlags, TurnFlags
from dunnock.cli.attachments import MAX_CHARACTERS, is_text_waiting, read_files
from dunnock.cli.console import is_interactive, notice, piped_lines, show, warn_if_cut
from dunnock.cli.options import (
    ConfigFile,
    Images,
    LlmFlags,
    ModelSource,
    SamplingFlags,
    System,
)
from dunnock.cli.parameters import Argument, Option
from dunnock.cli.starting import starting
from dunnock.errors import InvalidRequest

if TYPE_CHECKING:
    from dunnock.text.tokenizer.tokenizer import Tokenizer

_UNUSED = (
    "the text on standard input is not part of the prompt; add --file - to include it, "
    f"or <{os.devnull} to silence this"
)


def run(
    model: ModelSource,
    prompt: Annotated[
        str | None,
        Argument(metavar="PROMPT", help="As -, or by default without --file, standard input."),
    ] = None,
    *,
    files: Annotated[
        list[str] | None,
        Option(
            "--file",
            metavar="FILE",
            help="Put this UTF-8 text before the prompt; - is standard input. Repeatable, up to "
            f"{MAX_CHARACTERS:,} characters in all.",
        ),
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.")] = False,
    images: Images = None,
    system: System = None,
    config: ConfigFile = None,
    as_json: Annotated[
        bool, Option("--json", help="Print each answer whole, as one line of JSON.")
    ] = False,
    n: Annotated[int, Option("--n", help="The number of answers. Needs --json.")] = 1,
    logprobs: Annotated[
        int | None, Option(help="Score the answer, with this many rivals a token. Needs --json.")
    ] = None,
    prompt_logprobs: Annotated[
        int | None, Option(help="Score the prompt likewise. Needs --json.")
    ] = None,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
    turn: TurnFlags,
    flags: LlmFlags,
) -> None:
    """Answer one prompt, streaming to standard output."""
    with starting():
        from dunnock.engine.request import chat_request, prompt_requests
        from dunnock.engine.stream import ResultStream
        from dunnock.sampling.params import with_default_ends
        from dunnock.text.chat.image_parts import read_image_file

        params = sampling.params(
            n=n, logprobs=logprobs, prompt_logprobs=prompt_logprobs, **constraint.settings()
        )
        if not as_json and (n, logprobs, prompt_logprobs) != (1, None, None):
            raise InvalidRequest("--n, --logprobs and --prompt-logprobs need --json")
        if raw and system is not None:
            raise InvalidRequest("--system needs the chat template, which --raw skips")
        if (settings := turn.settings()) and raw:
            raise InvalidRequest("tools and reasoning need the chat template, which --raw skips")
        if raw and images:
            raise InvalidRequest("--image needs the chat template, which --raw skips")
        names = files or []
        if prompt is None and not names:
            if is_interactive():
                raise InvalidRequest("give a prompt after the model, pipe one in, or use --file")
            prompt = "-"
        if (readers := [prompt, *names].count("-")) > 1:
            raise InvalidRequest("standard input can be read only once, so give - only once")
        attached, asked = _read_prompt(names, prompt, labelled=len(names) > 1 and not raw)
        pictures = list(map(read_image_file, images or ()))
        llm = flags.load(model, config)
    with llm, nullcontext() if readers else _noticing_unused_input():
        params = with_default_ends(params, llm.model.sampling_defaults)
        context = llm.engine.context
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": attached + asked, "images": pictures}
        ]
        if system is not None:
            messages.insert(0, {"role": "system", "content": system})
        if raw:
            given = _raw_ids(llm.tokenizer, attached, asked) if attached else asked
            [request] = prompt_requests(context, [given], params)
        else:
            request = chat_request(context, messages, params, **settings)
        with ResultStream(llm.engine, [request]) as stream:
            if not as_json:
                show(iter(stream), params, [])
                return
            stream.skip_deltas()
            for _ in stream:
                pass
        for completion in stream.completions():
            print(json.dumps(asdict(completion)))
            warn_if_cut(completion, params)


def _read_prompt(names: list[str], prompt: str | None, labelled: bool) -> tuple[str, str]:
    """The two parts of the whole prompt: the files' text, and the user's own."""
    attached = read_files(names, labelled=labelled)
    if prompt == "-":
        prompt = "".join(piped_lines()).removesuffix("\n")
    if not (attached or prompt):
        raise InvalidRequest("the prompt is empty")
    if names and not attached:
        notice("--file gave no text, so the model gets the prompt alone")
    return f"{attached}\n\n" if attached and prompt else attached, prompt or ""


def _raw_ids(tokenizer: "Tokenizer", attached: str, asked: str) -> list[int]:
    """The user's own text may spell out special tokens, but a file's stays text."""
    own = tokenizer.encode(asked, add_special=False)
    if own == tokenizer.encode(asked, add_special=False, parse_special=False):
        return tokenizer.encode(attached + asked, parse_special=False)
    return tokenizer.encode(attached, parse_special=False) + own


@contextmanager
def _noticing_unused_input() -> Iterator[None]:
    """Reading it unasked would take the lines of a shell's `while read` loop."""
    if was_waiting := is_text_waiting():
        notice(_UNUSED)
    yield
    if not was_waiting and is_text_waiting():  # the program that writes it was slow
        notice(_UNUSED)
