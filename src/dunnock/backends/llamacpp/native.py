"""The handles of llama.cpp, and its log. It aborts on a bad argument, so callers check first."""

import ctypes
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp as lib
import numpy as np

from dunnock.core.kv_blocks import BLOCK_TYPES
from dunnock.core.sequences import Chunk
from dunnock.errors import BadModel, ContextBuilderError, DecodeError, FfiError, UnsupportedModel
from dunnock.formats import quants
from dunnock.formats.tensor import Floats

_log = logging.getLogger(__package__)
_ERROR = 4  # GGML_LOG_LEVEL_ERROR
_heard = threading.local()


def _hear(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace").strip()
    _log.debug("%s", line)
    if level == _ERROR and hasattr(_heard, "errors"):
        _heard.errors.append(line)


_LISTENER = lib.llama_log_callback(_hear)  # llama.cpp keeps only its address
lib.llama_log_set(_LISTENER, None)
lib.llama_backend_init()


@contextmanager
def _listening() -> Iterator[list[str]]:
    """The errors that llama.cpp logs on this thread: its only way to say why a call failed."""
    _heard.errors = []
    try:
        yield _heard.errors
    finally:
        del _heard.errors


def _free_with(owner: object, free: Callable[[Any], None], pointer: Any, *needed: object) -> None:
    """Free `pointer` once, when `owner` goes, and keep what is `needed` until then."""
    finalizer = weakref.finalize(owner, lambda *_: free(pointer), *needed)
    finalizer.atexit = False  # a scheduler's thread may be inside llama.cpp at that moment


class Weights:
    """A `llama_model`."""

    def __init__(self, paths: Sequence[Path], *, offload: bool, repack: bool = True) -> None:
        params = lib.llama_model_default_params()
        params.n_gpu_layers, params.use_extra_bufts = -1 if offload else 0, repack
        self.offloads = offload
        names = (ctypes.c_char_p * len(paths))(*map(os.fsencode, paths))
        with _listening() as errors:
            self.pointer = lib.llama_model_load_from_splits(names, len(paths), params)
        if not self.pointer:
            cause = errors[0].partition(": ")[2] if errors else "it gave no reason"
            refusal = UnsupportedModel if "unknown" in cause else BadModel
            raise refusal(f"llama.cpp cannot load {paths[0]}: {cause}")
        _free_with(self, lib.llama_model_free, self.pointer)
        self.vocab = lib.llama_model_get_vocab(self.pointer)
        self.vocabulary: int = lib.llama_vocab_n_tokens(self.vocab)


@dataclass(frozen=True, kw_only=True)
class Settings:
    cells: int  # of KV cache, which all sequences share
    tokens: int  # in one call
    sequences: int
    kv_type: str
    threads: int
    whole: bool = False  # each call is one pass, as an encoder needs
    ranks: bool = False  # a sequence's rows are all its classifier's logits


class NativeContext:
    """A `llama_context`."""

    def __init__(self, weights: Weights, settings: Settings) -> None:
        params = lib.llama_context_default_params()
        # llama.cpp asserts that a batch has room for a token of each sequence.
        params.n_batch = max(settings.tokens, settings.sequences)
        params.n_ubatch = params.n_batch if settings.whole else min(params.n_batch, 512)
        params.n_ctx, params.n_seq_max = max(settings.cells, params.n_batch), settings.sequences
        params.n_threads = params.n_threads_batch = settings.threads
        params.type_k = params.type_v = quants.type_id(settings.kv_type.upper())
        params.kv_unified = params.swa_full = True
        params.op_offload = params.offload_kqv = weights.offloads
        params.embeddings = self._embeds = settings.whole
        params.pooling_type = (
            lib.LLAMA_POOLING_TYPE_RANK if settings.ranks else lib.LLAMA_POOLING_TYPE_NONE
        )
        if not (
            settings.kv_type in BLOCK_TYPES
            or (weights.offloads and lib.llama_supports_gpu_offload())
        ):
            # On a CPU, flash attention sums in 16 bits, by a route that depends on the batch.
            params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        with _listening() as errors:
            self.pointer = lib.llama_init_from_model(weights.pointer, params)
        if not self.pointer:
            cause = "; ".join(errors) or "it gave no reason"
            refusal = ContextBuilderError if "cache type" in cause else FfiError
            raise refusal(f"llama.cpp made no context: {cause}")
        _free_with(self, lib.llama_free, self.pointer, weights)
        self.memory = lib.llama_get_memory(self.pointer)  # null for most encoders
        self._weights, self._ranks = weights, settings.ranks
        self._window: int = lib.llama_model_n_swa(weights.pointer)
        self.width: int = (
            lib.llama_model_n_cls_out if self._ranks else lib.llama_model_n_embd_out
        )(weights.pointer)

    def forward(self, chunks: Sequence[Chunk]) -> list[Floats]:
        """Each chunk's rows. One call gives logits or hidden states, so both take two."""
        found: dict[int, Floats] = {}
        for hidden in (False, True):
            if some := [chunk for chunk in chunks if hidden != chunk.logits]:
                found.update(zip((c.seq_id for c in some), self._run(some, hidden), strict=True))
        return [found[chunk.seq_id] for chunk in chunks]

    def clear(self, seq_id: int) -> None:
        if self.memory:
            lib.llama_memory_seq_rm(self.memory, seq_id, -1, -1)

    def cut(self, seq_id: int, length: int) -> bool:
        """Keep the first `length` tokens. Says if that leaves all that the next token will see."""
        if not lib.llama_memory_seq_rm(self.memory, seq_id, length, -1):
            return False
        oldest = max(0, length - self._window) if self._window else 0
        first = lib.llama_memory_seq_pos_min(self.memory, seq_id)
        return bool(0 <= first <= oldest and self.length(seq_id) == length)

    def copy(self, source: int, target: int) -> None:
        self.clear(target)
        lib.llama_memory_seq_cp(self.memory, source, target, -1, -1)

    def length(self, seq_id: int) -> int:
        return int(lib.llama_memory_seq_pos_max(self.memory, seq_id)) + 1

    def _run(self, chunks: Sequence[Chunk], hidden: bool) -> list[Floats]:
        starts = np.cumsum([0, *(len(chunk.tokens) for chunk in chunks)])
        rows = [
            start + np.array(c.outputs, np.intp) for c, start in zip(chunks, starts, strict=False)
        ]
        wanted = np.full(starts[-1], hidden, np.int8)  # hidden states come for all tokens or none
        wanted[np.concatenate(rows)] = 1
        if hidden != self._embeds:
            lib.llama_set_embeddings(self.pointer, hidden)
            self._embeds = hidden
        self._decode(chunks, wanted)
        if self._ranks:
            scores = (lib.llama_get_embeddings_seq(self.pointer, c.seq_id) for c in chunks)
            return [
                _floats(p, 1, self.width).repeat(len(r), 0)
                for p, r in zip(scores, rows, strict=True)
            ]
        if hidden:
            states = _floats(lib.llama_get_embeddings(self.pointer), len(wanted), self.width)
            return [states[each] for each in rows]
        *splits, count = np.cumsum([len(each) for each in rows]).tolist()
        logits = _floats(lib.llama_get_logits(self.pointer), count, self._weights.vocabulary)
        return np.split(logits.copy(), splits)

    def _decode(self, chunks: Sequence[Chunk], wanted: np.ndarray) -> None:
        """The batch points into our own arrays, so there is nothing of it to free."""
        lengths = [len(chunk.tokens) for chunk in chunks]
        ids = np.array([chunk.seq_id for chunk in chunks], np.int32)
        positions = [np.arange(c.start, c.start + len(c.tokens), dtype=np.int32) for c in chunks]
        arrays = {
            "token": np.concatenate([np.array(chunk.tokens, np.int32) for chunk in chunks]),
            "pos": np.concatenate(positions),
            "n_seq_id": np.ones(len(wanted), np.int32),
            "seq_id": np.repeat(ids.ctypes.data + 4 * np.arange(len(ids), dtype=np.uintp), lengths),
            "logits": wanted,
        }
        types = dict(lib.llama_batch._fields_)
        pointers = {name: array.ctypes.data_as(types[name]) for name, array in arrays.items()}
        with _listening() as errors:
            code = lib.llama_decode(self.pointer, lib.llama_batch(n_tokens=len(wanted), **pointers))
        if code:
            error = DecodeError.from_code(code)
            for line in errors:
                error.add_note(line)
            raise error


def _floats(pointer: Any, rows: int, width: int) -> Floats:
    """A view of llama.cpp's memory, which the next call may free."""
    if not rows:
        return np.empty((0, width), np.float32)
    if not pointer:
        raise FfiError("llama.cpp gave no results for a batch that it decoded")
    return np.ctypeslib.as_array(pointer, (rows, width))
