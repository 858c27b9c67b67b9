"""The one place that calls the `tokenizers` library, whose interface changed in 1.0."""

import json
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, cast

import tokenizers

from dunnock.errors import BadModel, StringToTokenError
from dunnock.machine import release_freed_memory
from dunnock.text.tokenizer.detokenizer import FROM_BYTE
from dunnock.text.tokenizer.excerpts import Excerpts, ScoredMerges
from dunnock.text.tokenizer.vocabulary import Json, added_token

_COMPILES = hasattr(tokenizers.Tokenizer, "compile")  # from 1.0 on
_SLICE = 4096  # entries
# An excerpt takes as long for a character of text as the whole tables do for so many tokens.
_TOKENS_A_CHARACTER = 4
_EXCERPT_COST = 500  # in characters, beyond the text's own
_MOST_WHILE_BUILDING = 4000  # characters
# SentencePiece's pieces for single bytes and GPT-2's, with the text that each stands for.
_SPELLING = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
_SPELLING |= {(piece := chr(FROM_BYTE.get(byte, byte))): piece.encode() for byte in range(256)}


class Encoder:
    """Text to ids, with no truncation or padding. Threads may share it, and it releases the GIL.

    The library takes seconds to build the tables of a large vocabulary, and before 1.0 it holds the
    GIL meanwhile. So the first texts are encoded with `Excerpts`, until those have cost as much as
    the whole tables would.
    """

    _excerpts: Excerpts | None = None

    def __init__(self, spec: Json, count: int) -> None:
        # A token that no text holds. Put first, it makes the library treat what follows as coming
        # after a special token, where some SentencePiece models add no space.
        self._anchor = f"<{secrets.token_hex(16)}>"
        self._anchor_id = count
        added = [*spec["added_tokens"], added_token(count, self._anchor, {})]
        self._document = {"version": "1.0", **spec, "added_tokens": added}  # until it is built
        self._whole: dict[bool, Any] | None = None
        self._credit = count // _TOKENS_A_CHARACTER  # how much text excerpts may still encode
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Get ready for short texts, and raise any error that the whole tables would."""
        excerpts = None
        if self._document and self._credit > _EXCERPT_COST:
            with suppress(ValueError, TypeError, BadModel):
                excerpts = Excerpts(self._document["model"])
                if excerpts.is_approved:
                    _excerpt(self._document, excerpts, [""])  # this checks the other stages
                    self._excerpts = excerpts
                    return
        self.build()
        if excerpts:
            excerpts.approve()

    def complete(self) -> None:
        """Do the work that excerpts have put off."""
        if self._excerpts:
            self.build()
            release_freed_memory()  # building leaves tens of megabytes

    def build(self) -> dict[bool, Any]:
        """The whole tables, which encode faster than excerpts do."""
        with self._lock:
            if self._whole is None:
                document = self._document
                if isinstance(table := document["model"]["vocab"], dict):
                    # Left to choose its id, the library counts the table, which may have gaps.
                    table = table | {self._anchor: self._anchor_id}
                self._whole = _build(document | {"model": document["model"] | {"vocab": table}})
                self._document, self._excerpts = {}, None
            return self._whole

    def encode_batch(
        self, inputs: Sequence[str | tuple[str, str]], add_special: bool, parse_special: bool
    ) -> list[Any]:
        """One encoding, with `ids` and `type_ids`, for each text or pair of texts."""
        if (document := self._document) and (excerpts := self._excerpts):
            texts = [text for x in inputs for text in ([x] if isinstance(x, str) else x)]
            cost = _EXCERPT_COST + sum(map(len, texts))
            # A short text does not wait for the tables that another thread is building.
            if cost <= (_MOST_WHILE_BUILDING if self._lock.locked() else self._credit):
                self._credit -= cost
                built = _excerpt(document, excerpts, texts, parse_special)
                return _encode(built, inputs, add_special, parse_special)
            del document, excerpts  # so that their memory can be released
            self.complete()
        return _encode(self._whole or self.build(), inputs, add_special, parse_special)

    def encode_between(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of the stretches of one text that lie between its special tokens."""
        inputs = [texts[0], *(self._anchor + text for text in texts[1:])]
        first, *rest = self.encode_batch(inputs, add_special=False, parse_special=False)
        return [first.ids, *(encoding.ids[1:] for encoding in rest)]

    def offsets(self, text: str) -> list[tuple[int, int]] | None:
        """Where each token starts and ends, in characters. From 1.0 on, the library cannot say."""
        if _COMPILES:
            return None
        return list(self.build()[True].encode_batch([text], add_special_tokens=False)[0].offsets)

    def framed_blanks(self, texts: int) -> tuple[list[int], list[int], list[int]]:
        """The ids and type ids for one or two texts of a single token, and those tokens' places."""
        blanks = self._anchor if texts == 1 else (self._anchor, self._anchor)
        [encoding] = self.encode_batch([blanks], add_special=True, parse_special=True)
        ids = list(encoding.ids)
        places = [place for place, token in enumerate(ids) if token == self._anchor_id]
        return ids, list(encoding.type_ids), places

    def token_of(self, piece: str) -> int | None:
        """The id of the token that is spelled so, if there is one."""
        if (document := self._document) and self._excerpts:
            return cast(int | None, document["model"]["vocab"].get(piece))
        return cast(int | None, self.build()[True].token_to_id(piece))


def _excerpt(
    document: Json, excerpts: Excerpts, texts: Sequence[str], parse_special: bool = True
) -> dict[bool, Any]:
    """A tokenizer that encodes these texts as the whole `document` does."""
    whole = "".join(texts)
    added = [x for x in document["added_tokens"] if x["normalized"] or x["content"] in whole]
    ids = {each["content"]: each["id"] for each in added}
    # A model that merges nothing and has a token for each byte shows the text that reaches it.
    table = {piece: token for token, piece in enumerate(dict.fromkeys([*_SPELLING, *ids]))}
    speller = document | {
        "model": {"type": "BPE", "byte_fallback": True, "vocab": table, "merges": []},
        "added_tokens": [each | {"id": table[each["content"]]} for each in added],
        "post_processor": None,
    }
    encodings = _encode(_build(speller), texts, False, parse_special)
    # The model itself gives an added token of one character, where it would else spell that out.
    data = [_SPELLING.get(piece, piece.encode() if len(piece) == 1 else b"") for piece in table]
    seen = b"".join(data[i] for each in encodings for i in each.ids)
    model = excerpts.model_for(seen.decode(errors="ignore"), ids)
    return _build(document | {"model": model, "added_tokens": added})


def _encode(
    built: dict[bool, Any],
    inputs: Sequence[str | tuple[str, str]],
    add_special: bool,
    parse_special: bool,
) -> list[Any]:
    library = built[parse_special]
    try:
        if _COMPILES:
            return list(
                library.encode_batch(
                    inputs, add_special_tokens=add_special, encode_special_tokens=not parse_special
                )
            )
        return list(library.encode_batch_fast(inputs, add_special_tokens=add_special))
    except BaseException as error:
        if not _is_library_fault(error):
            raise
        raise StringToTokenError(f"the tokenizer cannot encode this text: {error}") from None


def _json(value: Any) -> str:
    """A large table goes in slices, as the encoder holds the GIL while other models may stream."""
    dumps = partial(json.dumps, ensure_ascii=False, check_circular=False)
    if isinstance(value, ScoredMerges):
        value = list(value)
    if not isinstance(value, list | dict) or len(value) <= _SLICE:
        if isinstance(value, dict) and any(
            isinstance(each, list | dict) for each in value.values()
        ):
            return (
                "{" + ",".join(f"{dumps(key)}:{_json(each)}" for key, each in value.items()) + "}"
            )
        return dumps(value)
    items, kind = (iter(value.items()), dict) if isinstance(value, dict) else (iter(value), list)
    slices = (dumps(kind(islice(items, _SLICE)))[1:-1] for _ in range(0, len(value), _SLICE))
    return ",".join(slices).join(dumps(kind()))


def _build(document: Json) -> dict[bool, Any]:
    """The library's tokenizer for each value of `parse_special`."""
    try:
        library: Any = tokenizers.Tokenizer.from_str(_json(document))
        if _COMPILES:
            return dict.fromkeys((False, True), library.compile())
        # Before 1.0 the option is state, and a lock around it would make short texts wait for
        # long ones. A second tokenizer shares the first one's tables.
        plain: Any = tokenizers.Tokenizer(library.model)
        for name in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(plain, name, getattr(library, name))
        plain.add_tokens([token for _, token in sorted(library.get_added_tokens_decoder().items())])
        plain.encode_special_tokens = True
        return {False: plain, True: library}
    except BaseException as error:
        if not _is_library_fault(error):
            raise
        raise BadModel(f"the tokenizer cannot be built: {error}") from None


def _is_library_fault(error: BaseException) -> bool:
    # The library raises bare Exceptions, and Rust's panics derive from BaseException alone.
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"
