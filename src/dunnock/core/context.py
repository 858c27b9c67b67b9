"""The public seam: sequences of tokens, extended a batch at a time, on any backend."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from dunnock.checks import shown, token_ids, whole
from dunnock.core import decoding, dumps
from dunnock.core.batch import Batch
from dunnock.core.kv_blocks import BLOCK_TYPES
from dunnock.core.loaded import LoadedModel
from dunnock.core.paged_sequences import PagedSequences
from dunnock.core.prompts import checked_prompt, generate
from dunnock.core.sequences import Limits, Sequences
from dunnock.errors import (
    BatchError,
    DecodeError,
    DunnockError,
    EmptyBuffer,
    InferenceError,
    InvalidRequest,
    NseqTooLarge,
    NtokTooLarge,
    SamplingError,
)
from dunnock.formats.tensor import Floats
from dunnock.sampling.params import SamplingParams, resolve
from dunnock.sampling.sampler import Sampler
from dunnock.stopping import deferring_signals


class _Output(NamedTuple):
    logits: Floats  # [vocabulary]
    seq_id: int
    length: int  # of the sequence, up to and including this row's token


class Context:
    """A KV cache over one model. Calls from several threads take turns.

    `sequences` and `lock` are for a scheduler, and are provisional.
    """

    def __init__(
        self, model: LoadedModel, limits: Limits, sequences: Sequences, sampling: SamplingParams
    ) -> None:
        self.model = model
        self.sequences = sequences
        self.lock = threading.RLock()
        self._limits = limits
        self._sampling = sampling
        self._outputs: dict[int, _Output] = {}  # by row of the last batch

    @property
    def n_ctx(self) -> int:
        return self._limits.n_ctx

    @property
    def max_batch_len(self) -> int:
        return self._limits.n_batch

    @property
    def n_seq_max(self) -> int:
        return self._limits.n_seq_max

    @property
    def kv_type(self) -> str:
        return self._limits.kv_type

    def inference(self, prompt: str | Sequence[int], *, max_tokens: int | None = None) -> str:
        """Clear the context, and continue `prompt` with its sampler. It is left empty."""
        model, params = self.model, replace(self._sampling, max_tokens=max_tokens)
        tokens, most = checked_prompt(model, min(model.max_model_len, self.n_ctx), prompt, params)
        with self._changing():
            self.clear()
            try:
                return generate(model, self.sequences, self.max_batch_len, tokens, params, most)
            except DunnockError:
                raise
            except Exception as error:
                raise InferenceError(f"{type(error).__name__}: {error}") from error
            finally:
                self.clear()

    def str_to_tokens(
        self, text: str, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        tokenizer = self.model.tokenizer
        return tokenizer.encode(text, add_special=add_special, parse_special=parse_special)

    def token_to_bytes(self, token: int, special: bool = False, lstrip: int = 0) -> bytes:
        """A token's bytes, less up to `lstrip` leading spaces. Control tokens need `special`."""
        return self.model.tokenizer.token_to_bytes(token, special=special, lstrip=lstrip)

    def new_batch(self, tokens: int | None = None, sequences: int | None = None) -> Batch:
        """Room for `tokens` tokens, each in up to `sequences` sequences. By default, the most."""
        tokens = self.max_batch_len if tokens is None else tokens
        sequences = self.n_seq_max if sequences is None else sequences
        tokens = whole("tokens", tokens, -(2**64), 2**64, BatchError)
        sequences = whole("sequences", sequences, -(2**64), 2**64, BatchError)
        if tokens < 1 or sequences < 1:
            raise EmptyBuffer("a batch needs room for at least one token and one sequence")
        if tokens > self.max_batch_len:
            raise NtokTooLarge(tokens, self.max_batch_len)
        if sequences > self.n_seq_max:
            raise NseqTooLarge(sequences, self.n_seq_max)
        return Batch(tokens, sequences)

    def decode(self, batch: Batch) -> None:
        """Compute the batch. If that is refused or interrupted, the context stays as it was."""
        if not isinstance(batch, Batch):
            raise DecodeError(f"decode takes a batch from new_batch, not {shown(batch)}")
        entries = tuple(batch._entries)
        with self._changing():
            logits = decoding.decode(self.sequences, entries, self._limits, self.model.vocabulary)
            self._outputs = {
                row: _Output(values, int(min(entries[row].seq_ids)), int(entries[row].position) + 1)
                for row, values in logits.items()
            }

    def logits(self, index: int) -> Floats:
        """[vocabulary], for token `index` of the last batch. The array is the caller's own."""
        return self._output(index).logits.copy()

    def sample(self, index: int) -> int | None:
        """The token to follow token `index` of the last batch; None at the end of generation."""
        model = self.model
        params = resolve(self._sampling, model.sampling_defaults, model.vocabulary)
        with self.lock:
            logits, seq_id, length = self._output(index)
            before: Sequence[int] = range(length)  # only a penalty reads more than its length
            if params.repetition_penalty != 1:
                before = self.sequences.tokens(seq_id)[:length]
        sampler = Sampler(
            params, prompt=before, end_tokens=model.tokenizer.end_tokens, choice=seq_id
        )
        token = sampler.sample(logits)
        return None if sampler.ends(token) else token

    def tokens(self, seq_id: int) -> list[int]:
        """The ids that a sequence holds. Its next position is their number."""
        with self.lock:
            return list(self.sequences.tokens(self._seq_id(seq_id)))

    def truncate(self, seq_id: int, length: int) -> None:
        """Keep at most the first `length` tokens of a sequence."""
        length = whole("length", length, 0, 2**63 - 1, InvalidRequest)
        with self._changing():
            seq_id = self._seq_id(seq_id)
            if length < len(self.sequences.tokens(seq_id)):
                self.sequences.truncate(seq_id, length)

    def fork(self, source: int, target: int) -> None:
        """Replace `target` by a copy of `source` that shares its memory."""
        source, target = self._seq_id(source), self._seq_id(target)
        if source != target:
            with self._changing():
                self.sequences.fork(source, target)

    def drop(self, seq_id: int) -> None:
        """Empty a sequence."""
        self.truncate(seq_id, 0)

    def clear(self) -> None:
        """Empty every sequence, and forget the last batch's logits."""
        with self._changing():
            self._outputs = {}
            for seq_id in range(self.n_seq_max):
                self.drop(seq_id)

    def dump(self, seq_id: int) -> bytes:
        """A sequence as bytes, for any context of the same model, precision and KV type."""
        with self._changing():
            tokens, state = self.tokens(seq_id), self.sequences.dump(self._seq_id(seq_id))
        return dumps.pack(self.model.identity, self.kv_type, tokens, state, self._rotates)

    def restore(self, seq_id: int, data: bytes) -> None:
        """Replace a sequence by a dump. If that is refused, the sequence stays as it was."""
        seq_id = self._seq_id(seq_id)
        tokens, state, is_rotated = dumps.unpack(data, self.model.identity, self.kv_type)
        if len(tokens) > self.model.max_model_len:
            raise InvalidRequest(
                f"the dump has {len(tokens)} tokens, and max_model_len is "
                f"{self.model.max_model_len}"
            )
        tokens = token_ids(tokens, self.model.vocabulary, InvalidRequest)
        if is_rotated != self._rotates:
            if not (isinstance(self.sequences, PagedSequences) and self.kv_type in BLOCK_TYPES):
                raise InvalidRequest("the dump has format version 2, which this context cannot use")
            state = self.sequences.layout.rotated_dump(len(tokens), state)
        with self._changing():
            self.sequences.restore(seq_id, tokens, state)

    @property
    def _rotates(self) -> bool:
        return self.model.capabilities.rotates_kv and self.kv_type in BLOCK_TYPES

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self.lock, deferring_signals():
            yield

    def _seq_id(self, seq_id: int) -> int:
        return whole("a sequence id", seq_id, 0, self.n_seq_max - 1, InvalidRequest)

    def _output(self, index: int) -> _Output:
        output = self._outputs.get(whole("a token's index", index, 0, 2**31, SamplingError))
        if output is None:
            raise SamplingError(f"the last batch did not request logits for its token {index}")
        return output
