"""A decoder's sequences, over any backend's executor."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dunnock.core.executor import PAGE_TOKENS, Capacity, Ints, Program, Step
from dunnock.core.image_encoder import ImageEncoder
from dunnock.core.layout import Layout
from dunnock.core.memory import Memory
from dunnock.core.pages import Pages
from dunnock.core.prefixes import History, prefix_keys, root_key
from dunnock.core.sequences import VERSION, Adapter, Chunk, Limits, Rows
from dunnock.core.slots import Slots
from dunnock.core.spans import with_images
from dunnock.core.steps import (
    Bounds,
    build_step,
    check_chunks,
    check_room,
    split_result,
    with_adapter,
    with_hidden,
)
from dunnock.errors import DecodeError
from dunnock.models.network import Network
from dunnock.models.ops import Rope
from dunnock.text.chat.image_prompt import Span

PREFIX_CACHE_BYTES = 512 << 20


class PagedSequences:
    """Implements `Sequences`. It keeps their ids, and each `Memory` follows."""

    version = VERSION
    reuse_unit = PAGE_TOKENS

    def __init__(
        self,
        network: Network,
        program: Program,
        limits: Limits,
        identity: bytes = b"",
        images: ImageEncoder | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        self.adapter = adapter  # for the sequences that name none
        self._limits, self.layout = limits, Layout(network, limits.kv_type)
        self._bounds = Bounds.of(network, limits)
        self._root = partial(root_key, identity, limits.kv_type)
        self._histories: dict[int, History] = {}  # only of sequences that hold something
        self._most_cached = PREFIX_CACHE_BYTES // max(PAGE_TOKENS * self.layout.token_bytes, 1)
        # Each sequence may end in a part-filled page, and one more serves while it is copied.
        pages = limits.n_ctx // PAGE_TOKENS + limits.n_seq_max + 1
        capacity = self.capacity = Capacity(
            min(limits.n_batch, limits.n_ctx), limits.n_seq_max, pages, limits.kv_type
        )
        self.executor = program.executor(capacity)
        self.pages = Pages(self.executor, capacity, self._bounds.longest)
        has_axes = any(rope.axes is not None for rope in network.parts(Rope))
        self._step_of = partial(_step_of, self.pages.table, images, has_axes)
        self.needs_snapshots, self.slots = bool(network.states), None
        if network.states:
            self.slots = Slots(self.executor, self.layout, self._step_of, capacity.tokens)
        self._memories: list[Memory] = [self.pages, self.slots] if self.slots else [self.pages]
        self.on_progress: Callable[[Chunk, History], None] | None = None  # for `DiskPrefixes`

    def forward(self, chunks: Sequence[Chunk]) -> list[Rows]:
        check_chunks(chunks, self._bounds, self.tokens, self.used())
        chunks = with_adapter(chunks, self.adapter)
        histories = [self._history(chunk.seq_id, chunk.spans, chunk.adapter) for chunk in chunks]
        if [own.adapter for own in histories] != [chunk.adapter for chunk in chunks]:
            raise DecodeError("a sequence must keep the adapter that it started with")
        try:
            for memory in self._memories:
                for chunk, history in zip(chunks, histories, strict=True):
                    memory.prepare(chunk, history)
            self._report(chunks, histories)
            result = self.executor.forward(step := self._step_of(chunks))
            for chunk, history in zip(chunks, histories, strict=True):
                history.extend(chunk.tokens)
                self._histories[chunk.seq_id] = history
                for memory in self._memories:
                    memory.commit(chunk, history)
            self._report(chunks, histories)
        except BaseException:
            for chunk in chunks:
                self._roll_back(chunk.seq_id, chunk.start)
            raise
        finally:
            self._trim_cache()
        rows = split_result(chunks, result)
        return with_hidden(rows, chunks, step, result) if any(c.hidden for c in chunks) else rows

    def tokens(self, seq_id: int) -> Sequence[int]:
        return self._histories[seq_id].tokens if seq_id in self._histories else ()

    def used(self) -> int:
        return self.pages.used(self._histories)

    def cached(self) -> int:
        return PAGE_TOKENS * len(self.pages.pool.cached)

    def truncate(self, seq_id: int, length: int) -> None:
        if length < len(self.tokens(seq_id)):
            self._roll_back(seq_id, length)
            self._trim_cache()

    def fork(self, source: int, target: int) -> None:
        self.truncate(target, 0)
        if original := self._histories.get(source):
            for memory in reversed(self._memories):  # only states can fail to be copied
                memory.fork(source, target)
            keys, tokens = list(original.keys), list(original.tokens)
            self._histories[target] = replace(original, keys=keys, tokens=tokens)
            self._trim_cache()

    def reuse(
        self,
        seq_id: int,
        tokens: Sequence[int],
        spans: Sequence[Span] = (),
        adapter: Adapter | None = None,
    ) -> int:
        root = self._root(adapter := adapter or self.adapter)
        keys: Iterable[bytes] = prefix_keys(root, tokens, 0, spans)
        for memory in self._memories:
            keys = found = memory.find(keys)
        if length := PAGE_TOKENS * len(found):
            history = History([root, *found], list(tokens[:length]), spans, adapter)
            self._histories[seq_id] = history
            for memory in self._memories:
                memory.resume(seq_id, history)
        return length

    def last_key(self, seq_id: int, adapter: Adapter | None) -> bytes:
        return self._history(seq_id, (), adapter).keys[-1]

    def append_page(
        self,
        seq_id: int,
        ids: Sequence[int],
        spans: Sequence[Span],
        adapter: Adapter | None,
        key: bytes,
        fill: Callable[[list[np.ndarray]], bool],
    ) -> bool:
        """Extend a sequence of full pages by one that was computed earlier, as `Pages.append` does.

        The caller has made sure of room for it, and ends with `set_states` if there are any.
        """
        if is_added := self.pages.append(seq_id, key, fill):
            self._histories.setdefault(seq_id, self._history(seq_id, spans, adapter)).extend(ids)
            self._trim_cache()
        return is_added

    def set_states(self, seq_id: int, layers: list[np.ndarray]) -> None:
        assert self.slots is not None
        self.slots.write(seq_id, self._histories[seq_id], layers)

    def dump(self, seq_id: int) -> bytes:
        if (history := self._histories.get(seq_id)) is None:
            return b""
        state = memoryview(bytearray(self.layout.dump_bytes(len(history.tokens))))
        views = self.layout.dump_views(len(history.tokens), state)
        for memory, layers in zip(self._memories, views, strict=False):
            memory.read(seq_id, history, layers)
        return bytes(state)

    def restore(self, seq_id: int, tokens: list[int], state: memoryview) -> None:
        views = self.layout.checked_dump_views(len(tokens), state)
        check_room(len(tokens), self.pages.used_without(seq_id, self._histories), self._limits)
        self.truncate(seq_id, 0)
        if not tokens:
            return
        # A dump is not trusted, so its keys start from a root that no other sequence can have.
        history = History([secrets.token_bytes(len(self._root()))], adapter=self.adapter)
        history.extend(tokens)
        try:
            for memory, layers in zip(self._memories, views, strict=False):
                memory.write(seq_id, history, layers)
        except BaseException:
            self._roll_back(seq_id, 0)
            raise
        self._histories[seq_id] = history
        self._trim_cache()

    def audit(self) -> None:
        """Assert that every page and slot is accounted for."""
        for memory in self._memories:
            memory.audit(self._histories)
        assert self.used() + self.cached() <= self._limits.n_ctx or not self.cached()

    def _history(self, seq_id: int, spans: Sequence[Span], adapter: Adapter | None) -> History:
        """The sequence's own, or else the one that it would start with."""
        if history := self._histories.get(seq_id):
            return history
        adapter = adapter or self.adapter
        return History([self._root(adapter)], spans=spans, adapter=adapter)

    def _report(self, chunks: Sequence[Chunk], histories: list[History]) -> None:
        if self.on_progress is not None:
            for chunk, history in zip(chunks, histories, strict=True):
                self.on_progress(chunk, history)

    def _roll_back(self, seq_id: int, length: int) -> None:
        for memory in self._memories:
            memory.roll_back(seq_id, length)
        if length:
            self._histories[seq_id].truncate(length)
        else:
            self._histories.pop(seq_id, None)

    def _trim_cache(self) -> None:
        """The prefix cache has only the part of `n_ctx` that sequences leave."""
        if self.pages.pool.cached:
            room = max(0, self._limits.n_ctx - self.used()) // PAGE_TOKENS
            self.pages.pool.trim(min(room, self._most_cached))


def _step_of(
    table: Ints, images: ImageEncoder | None, has_axes: bool, chunks: Sequence[Chunk]
) -> Step:
    step = build_step(chunks, table)
    if not any(chunk.spans for chunk in chunks):
        return step
    assert images is not None
    return with_images(step, chunks, images, has_axes)
