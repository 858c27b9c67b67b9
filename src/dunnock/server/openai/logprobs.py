"""The shapes in which replies give log-probabilities. Their long lists are iterators."""

import codecs
from collections.abc import Iterator, Sequence

from dunnock.sampling.logprobs import Logprob
from dunnock.server.encoding import Json
from dunnock.text.tokenizer.tokenizer import Tokenizer


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """A token's text. Part of a character is given as bytes, so that no two look alike."""
    data = tokenizer.token_to_bytes(token, special=True)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(tokenizer: Tokenizer, entries: Sequence[Logprob] | None) -> Json | None:
    """OpenAI's chat shape. A special token has no bytes, as it adds none to the content."""
    if entries is None:
        return None

    def scored(token: int, logprob: float) -> Json:
        data = list(tokenizer.token_to_bytes(token))
        return {"token": token_text(tokenizer, token), "logprob": logprob, "bytes": data}

    content = (
        scored(entry.token_id, entry.logprob) | {"top_logprobs": [scored(*p) for p in entry.top]}
        for entry in entries
    )
    return {"content": content, "refusal": None}


def prompt_logprobs(
    tokenizer: Tokenizer, entries: Sequence[Logprob | None], top: int
) -> Iterator[Json | None]:
    """vLLM's shape, keyed by token id. A token outside the `top` likeliest has no rank."""

    def scores(entry: Logprob) -> Json:
        ranks = {token: rank for rank, (token, _) in enumerate(entry.top, 1)}
        return {
            str(token): {
                "logprob": logprob,
                "rank": ranks.get(token),
                "decoded_token": token_text(tokenizer, token),
            }
            for token, logprob in ((entry.token_id, entry.logprob), *entry.top[:top])
        }

    return (None if entry is None else scores(entry) for entry in entries)


class TextLogprobs:
    """OpenAI's completions shape, for one choice. Offsets count from the start of the prompt."""

    def __init__(self, tokenizer: Tokenizer, top: int, prompt: str) -> None:
        self._tokenizer = tokenizer
        self._top = top
        self._prompt = prompt
        self._offset = len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of_prompt(self, tokens: Sequence[int], entries: Sequence[Logprob | None]) -> Json:
        return self._columns(tokens, entries, self._prompt_offsets(tokens))

    def of_answer(self, entries: Sequence[Logprob]) -> Json:
        """The answer's next tokens. Encode the result before calling this again."""
        tokens = [entry.token_id for entry in entries]
        return self._columns(tokens, entries, self._answer_offsets(tokens))

    def _prompt_offsets(self, tokens: Sequence[int]) -> Iterator[int]:
        decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
        for token in tokens:
            yield offset
            piece = decoder.decode(self._tokenizer.token_to_bytes(token, special=True))
            if not self._prompt.startswith(piece, offset):  # the tokenizer added a BOS or a space
                piece = piece.removeprefix(" ") if self._tokenizer.token_to_bytes(token) else ""
            offset = min(offset + len(piece), len(self._prompt))

    def _answer_offsets(self, tokens: Sequence[int]) -> Iterator[int]:
        for token in tokens:
            yield self._offset
            self._offset += len(self._decoder.decode(self._tokenizer.token_to_bytes(token)))

    def _columns(
        self, tokens: Sequence[int], entries: Sequence[Logprob | None], offsets: Iterator[int]
    ) -> Json:
        return {
            "tokens": (token_text(self._tokenizer, token) for token in tokens),
            "token_logprobs": (entry and entry.logprob for entry in entries),
            "top_logprobs": (entry and self._rivals(entry) for entry in entries),
            "text_offset": offsets,
        }

    def _rivals(self, entry: Logprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two with one name, the likelier wins."""
        rivals: dict[str, float] = {}
        for token, logprob in (*entry.top[: self._top], (entry.token_id, entry.logprob)):
            rivals.setdefault(token_text(self._tokenizer, token), logprob)
        return rivals
