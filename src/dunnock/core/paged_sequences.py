"""Sequences in a paged KV cache, over any backend's executor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from dunnock.core import layout
from dunnock.core.executor import PAGE_TOKENS, Capacity, KvType, Program, StepResult
from dunnock.core.pages import NO_PAGE, PagePool
from dunnock.core.sequences import VERSION, Chunk, Limits
from dunnock.core.steps import (
    build_step,
    check_chunks,
    check_length,
    check_room,
    check_starts,
    split_result,
)
from dunnock.errors import InvalidRequest
from dunnock.formats.tensor import Floats
from dunnock.models.network import Network

PREFIX_CACHE_BYTES = 512 << 20


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(slots=True)
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    indexed: int = 0  # how many of the pages, from the first, are in the prefix index


class PagedSequences:
    """Implements `Sequences`.

    Against `n_ctx`, a full page counts once however many sequences share it, and a sequence's
    tokens past its last full page count as its own. So copying a page to write to it costs nothing.
    """

    version = VERSION
    reuse_unit = PAGE_TOKENS

    def __init__(self, network: Network, program: Program, limits: Limits) -> None:
        self._network = network
        self._limits = limits
        self._longest = min(network.max_length, limits.n_ctx)
        # Each sequence may end in a part-filled page, and one more serves while it is copied.
        pages = limits.n_ctx // PAGE_TOKENS + limits.n_seq_max + 1
        page_bytes = PAGE_TOKENS * layout.token_bytes(network, limits.kv_type)
        self._pool = PagePool(pages, PREFIX_CACHE_BYTES // max(page_bytes, 1))
        self._live: dict[int, _Sequence] = {}  # only sequences that hold something
        # The live sequences' pages again, as a step wants them, so that none converts a list.
        self._table = np.zeros((limits.n_seq_max, _pages_for(self._longest)), np.int32)
        rows = min(limits.n_batch, limits.n_ctx)
        self._executor = program.executor(
            Capacity(rows, limits.n_seq_max, pages, cast(KvType, limits.kv_type))
        )

    def forward(self, chunks: Sequence[Chunk]) -> list[Floats]:
        self._check(chunks)
        try:
            for chunk in chunks:
                self._reserve(chunk)
            result = self._compute(chunks)
            for chunk in chunks:
                self._commit(chunk)
        except BaseException:
            self._roll_back(chunks)
            raise
        return split_result(chunks, result)

    def tokens(self, seq_id: int) -> Sequence[int]:
        return self._live[seq_id].tokens if seq_id in self._live else ()

    def used(self) -> int:
        holders = self._pool.holders
        used = PAGE_TOKENS * len(holders)
        ending_in: dict[int, int] = {}
        for sequence in self._live.values():
            if tail := len(sequence.tokens) % PAGE_TOKENS:
                page = sequence.pages[-1]
                ending_in[page] = ending_in.get(page, 0) + 1
                full_for_none = ending_in[page] == holders[page]
                used += tail - PAGE_TOKENS * full_for_none
        return used

    def cached(self) -> int:
        return PAGE_TOKENS * len(self._pool.cached)

    def truncate(self, seq_id: int, length: int) -> None:
        sequence = self._live.get(seq_id)
        if sequence is None:
            return
        kept = _pages_for(length)
        del sequence.tokens[length:]
        sequence.indexed = min(sequence.indexed, length // PAGE_TOKENS)
        self._table[seq_id, kept : len(sequence.pages)] = 0
        while len(sequence.pages) > kept:
            self._pool.release(sequence.pages.pop())
        if not length:
            del self._live[seq_id]

    def fork(self, source: int, target: int) -> None:
        self.truncate(target, 0)
        if original := self._live.get(source):
            self._share(target, original.tokens, original.pages, original.indexed)

    def reuse(self, seq_id: int, tokens: Sequence[int]) -> int:
        pages = self._indexed_pages(tokens)
        length = len(pages) * PAGE_TOKENS
        if pages:
            self._share(seq_id, tokens[:length], pages, indexed=len(pages))
        return length

    def dump(self, seq_id: int) -> bytes:
        sequence, kv_type = self._live.get(seq_id, _Sequence()), self._limits.kv_type
        length = len(sequence.tokens)
        state = bytearray(layout.stored_bytes(self._network, kv_type, length))
        caches, states = layout.stored_views(self._network, kv_type, length, memoryview(state))
        for layer, stored in zip(states, self._read_states(seq_id), strict=True):
            layer[:] = stored
        for start, page in zip(range(0, length, PAGE_TOKENS), sequence.pages, strict=True):
            for layer, stored in zip(caches, self._executor.read_page(page), strict=True):
                layer[:, start : start + PAGE_TOKENS] = stored[:, : length - start]
        return bytes(state)

    def restore(self, seq_id: int, tokens: list[int], state: memoryview) -> None:
        length = len(tokens)
        layers, states = layout.stored_views(self._network, self._limits.kv_type, length, state)
        if not all(map(layout.is_finite, layers + states)):
            raise InvalidRequest("the dump holds keys or values that are not finite")
        check_room(length, self._used_without(seq_id), self._limits)
        self.truncate(seq_id, 0)
        if not tokens:
            return
        chunk = Chunk(seq_id, 0, tokens, ())  # not remembered: nobody here computed it
        try:
            self._reserve(chunk)
            for index, page in enumerate(self._live[seq_id].pages):
                start = index * PAGE_TOKENS
                padding = [(0, 0), (0, max(0, start + PAGE_TOKENS - length)), (0, 0), (0, 0)]
                parts = [np.pad(each[:, start : start + PAGE_TOKENS], padding) for each in layers]
                self._executor.write_page(page, parts)
            self._commit(chunk)
            self._write_states(seq_id, states)
        except BaseException:
            self._roll_back([chunk])
            raise

    def audit(self) -> None:
        """Assert that every page is accounted for."""
        self._pool.audit([page for each in self._live.values() for page in each.pages])
        for seq_id, row in enumerate(self._table):
            sequence = self._live.get(seq_id, _Sequence())
            assert len(sequence.pages) == _pages_for(len(sequence.tokens))
            assert row.tolist() == sequence.pages + [0] * (len(row) - len(sequence.pages))

    def _check(self, chunks: Sequence[Chunk]) -> None:
        count = check_chunks(chunks, self._network, self._limits)
        check_starts(chunks, self.tokens)
        check_room(count, self.used(), self._limits)
        check_length(chunks, self._longest)

    def _used_without(self, seq_id: int) -> int:
        others = [each for other, each in self._live.items() if other != seq_id]
        full = {page for each in others for page in each.pages[: len(each.tokens) // PAGE_TOKENS]}
        return PAGE_TOKENS * len(full) + sum(len(each.tokens) % PAGE_TOKENS for each in others)

    def _reserve(self, chunk: Chunk) -> None:
        """Give the chunk's positions pages that only its sequence sees."""
        if not chunk.start:
            self._live[chunk.seq_id] = _Sequence()
        pages = self._live[chunk.seq_id].pages
        if chunk.start % PAGE_TOKENS and not self._pool.is_writable(shared := pages[-1]):
            copy = self._pool.take()
            self._executor.copy_page(shared, copy)
            self._table[chunk.seq_id, len(pages) - 1] = pages[-1] = copy
            self._pool.release(shared)
        while len(pages) * PAGE_TOKENS < chunk.start + len(chunk.tokens):
            pages.append(self._pool.take())
            self._table[chunk.seq_id, len(pages) - 1] = pages[-1]

    def _compute(self, chunks: Sequence[Chunk]) -> StepResult:
        """Run chunks whose positions have their pages."""
        width = _pages_for(max(chunk.start + len(chunk.tokens) for chunk in chunks))
        pages = self._table[[chunk.seq_id for chunk in chunks], :width]
        return self._executor.forward(build_step(chunks, pages))

    def _read_states(self, seq_id: int) -> list[np.ndarray]:
        return []

    def _write_states(self, seq_id: int, layers: list[np.ndarray]) -> None:
        assert not layers

    def _indexed_pages(self, tokens: Sequence[int]) -> list[int]:
        """The pages of the longest remembered prefix."""
        pages: list[int] = []
        for stop in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
            previous = pages[-1] if pages else NO_PAGE
            page = self._pool.find(previous, tokens[stop - PAGE_TOKENS : stop])
            if page is None:
                break
            pages.append(page)
        return pages

    def _commit(self, chunk: Chunk) -> None:
        sequence = self._live[chunk.seq_id]
        sequence.tokens += chunk.tokens
        while chunk.remember and sequence.indexed < len(sequence.tokens) // PAGE_TOKENS:
            self._index(chunk.seq_id, sequence.indexed)
            sequence.indexed += 1

    def _index(self, seq_id: int, place: int) -> None:
        sequence = self._live[seq_id]
        pages = sequence.pages
        tokens = sequence.tokens[place * PAGE_TOKENS : (place + 1) * PAGE_TOKENS]
        previous = pages[place - 1] if place else NO_PAGE
        self._table[seq_id, place] = pages[place] = self._pool.index(pages[place], previous, tokens)

    def _roll_back(self, chunks: Sequence[Chunk]) -> None:
        """Ctrl-C can land between any two lines, so trust only the sequences' own lists."""
        for chunk in chunks:
            sequence = self._live.pop(chunk.seq_id, _Sequence())
            self._table[chunk.seq_id] = 0
            if chunk.start:
                del sequence.tokens[chunk.start :], sequence.pages[_pages_for(chunk.start) :]
                self._table[chunk.seq_id, : len(sequence.pages)] = sequence.pages
                sequence.indexed = min(sequence.indexed, chunk.start // PAGE_TOKENS)
                self._live[chunk.seq_id] = sequence
        self._pool.recount([page for each in self._live.values() for page in each.pages])
        for seq_id, sequence in self._live.items():
            for place in range(sequence.indexed):
                self._index(seq_id, place)

    def _share(self, seq_id: int, tokens: Sequence[int], pages: list[int], indexed: int) -> None:
        for page in pages:
            self._pool.hold(page)
        self._table[seq_id, : len(pages)] = pages
        self._live[seq_id] = _Sequence(list(tokens), list(pages), indexed)
