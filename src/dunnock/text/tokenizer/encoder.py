"""The one place that calls the `tokenizers` library, whose interface changed in 1.0."""

import json
import secrets
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

import tokenizers

from dunnock.errors import BadModel, StringToTokenError
from dunnock.text.tokenizer.vocabulary import Json, added_token

_COMPILES = hasattr(tokenizers.Tokenizer, "compile")  # from 1.0 on
_SLICE = 4096  # entries


class Encoder:
    """Text to ids, with no truncation or padding. Threads may share it, and it releases the GIL.

    The library builds its tables on a thread, which takes seconds for a large vocabulary.
    """

    def __init__(self, spec: Json, count: int) -> None:
        # A token that no text holds. Put first, it makes the library treat what follows as coming
        # after a special token, where some SentencePiece models add no space.
        self._anchor = f"<{secrets.token_hex(16)}>"
        self._anchor_id = count
        added = [*spec["added_tokens"], added_token(count, self._anchor, {})]
        document = {"version": "1.0", **spec, "added_tokens": added}
        if isinstance(table := spec["model"]["vocab"], dict):
            # Left to choose its id, the library counts the table, which may have gaps.
            document["model"] = spec["model"] | {"vocab": table | {self._anchor: count}}
        self._document = document
        self._builder = ThreadPoolExecutor(1, "dunnock-tokenizer")
        self._building: Future[dict[bool, Any]] | None = None

    def start(self) -> "Future[dict[bool, Any]]":
        """Begin to build the tables, unless that has begun. Threads share it only after this."""
        if self._building is None:
            text = _json(self._document)
            self._building, self._document = self._builder.submit(_build, text), {}
        return self._building

    def wait(self) -> None:
        """Wait until the tables are built, and raise any error from building them."""
        building = self.start()
        self._builder.shutdown()
        building.result()

    def encode_batch(
        self, inputs: Sequence[str | tuple[str, str]], add_special: bool, parse_special: bool
    ) -> list[Any]:
        """One encoding, with `ids` and `type_ids`, for each text or pair of texts."""
        library = self.start().result()[parse_special]
        try:
            if _COMPILES:
                return list(
                    library.encode_batch(
                        inputs,
                        add_special_tokens=add_special,
                        encode_special_tokens=not parse_special,
                    )
                )
            return list(library.encode_batch_fast(inputs, add_special_tokens=add_special))
        except BaseException as error:
            if not _is_library_fault(error):
                raise
            raise StringToTokenError(f"the tokenizer cannot encode this text: {error}") from None

    def encode_between(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of the stretches of one text that lie between its special tokens."""
        inputs = [texts[0], *(self._anchor + text for text in texts[1:])]
        first, *rest = self.encode_batch(inputs, add_special=False, parse_special=False)
        return [first.ids, *(encoding.ids[1:] for encoding in rest)]

    def framed_blanks(self, texts: int) -> tuple[list[int], list[int], list[int]]:
        """The ids and type ids for one or two texts of a single token, and those tokens' places."""
        blanks = self._anchor if texts == 1 else (self._anchor, self._anchor)
        [encoding] = self.encode_batch([blanks], add_special=True, parse_special=True)
        ids = list(encoding.ids)
        places = [place for place, token in enumerate(ids) if token == self._anchor_id]
        return ids, list(encoding.type_ids), places

    def token_of(self, piece: str) -> int | None:
        """The id of the token that is spelled so, if there is one."""
        token: int | None = self.start().result()[True].token_to_id(piece)
        return token


def _json(value: Any) -> str:
    """A large table goes in slices, as the encoder holds the GIL while other models may stream."""
    dumps = partial(json.dumps, ensure_ascii=False, check_circular=False)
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


def _build(text: str) -> dict[bool, Any]:
    """The library's tokenizer for each value of `parse_special`."""
    try:
        library: Any = tokenizers.Tokenizer.from_str(text)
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
