"""From a caller's batch to forward passes."""

from collections.abc import Sequence

from dunnock.checks import whole
from dunnock.core.batch import Entry
from dunnock.core.sequences import Chunk, Limits, Sequences
from dunnock.errors import DecodeError, NseqTooLarge, NTokensZero, NtokTooLarge
from dunnock.formats.tensor import Floats
from dunnock.stopping import heed_stop

# The rows of the batch in one pass, under the ids of the sequences that share them.
_Pass = dict[tuple[int, ...], list[int]]


def decode(
    sequences: Sequences, entries: Sequence[Entry], limits: Limits, vocabulary: int
) -> dict[int, Floats]:
    """Compute all of the entries or none. Returns the logits asked for, by row."""
    if not entries:
        raise NTokensZero("the batch is empty")
    if len(entries) > limits.n_batch:
        raise NtokTooLarge(len(entries), limits.n_batch)
    entries = [_checked(entry, limits, vocabulary) for entry in entries]
    before = {i: len(sequences.tokens(i)) for entry in entries for i in entry.seq_ids}
    _check_positions(entries, dict(before))
    logits: dict[int, Floats] = {}
    try:
        for groups in _passes(entries):
            logits.update(_forward(sequences, entries, groups))
        heed_stop()  # a Ctrl-C that came meanwhile undoes the batch
    except BaseException:
        for seq_id, length in before.items():
            sequences.truncate(seq_id, length)
        raise
    return logits


def _checked(entry: Entry, limits: Limits, vocabulary: int) -> Entry:
    seq_ids = sorted({whole("a sequence id", i, 0, 2**31 - 1, DecodeError) for i in entry.seq_ids})
    if not seq_ids:
        raise DecodeError("a token must belong to a sequence, but its seq_ids is empty")
    if seq_ids[-1] >= limits.n_seq_max:
        raise NseqTooLarge(seq_ids[-1] + 1, limits.n_seq_max)
    token = whole("a token id", entry.token, 0, vocabulary - 1, DecodeError)
    position = whole("a position", entry.position, 0, 2**31 - 1, DecodeError)
    return Entry(token, position, tuple(seq_ids), entry.logits)


def _check_positions(entries: Sequence[Entry], lengths: dict[int, int]) -> None:
    for row, entry in enumerate(entries):
        for seq_id in entry.seq_ids:
            if entry.position != lengths[seq_id]:
                raise DecodeError(
                    f"token {row} of the batch has position {entry.position}, "
                    f"but sequence {seq_id} continues at {lengths[seq_id]}"
                )
            lengths[seq_id] += 1


def _passes(entries: Sequence[Entry]) -> list[_Pass]:
    """One pass, unless sequences that share tokens part ways within the batch."""
    passes: list[_Pass] = [{}]
    named: set[int] = set()
    for row, entry in enumerate(entries):
        if entry.seq_ids not in passes[-1]:
            if not named.isdisjoint(entry.seq_ids):
                passes.append({})
                named.clear()
            named.update(entry.seq_ids)
        passes[-1].setdefault(entry.seq_ids, []).append(row)
    return passes


def _forward(sequences: Sequences, entries: Sequence[Entry], groups: _Pass) -> dict[int, Floats]:
    """The first sequence of each group computes its tokens, and the others fork from it."""
    chunks = []
    for (first, *others), rows in groups.items():
        if any(sequences.tokens(other) != sequences.tokens(first) for other in others):
            raise DecodeError(
                f"token {rows[0]} of the batch is shared by sequences whose earlier tokens differ"
            )
        wanted = [index for index, row in enumerate(rows) if entries[row].logits]
        tokens = [entries[row].token for row in rows]
        chunks.append(Chunk(first, entries[rows[0]].position, tokens, wanted))
    logits: dict[int, Floats] = {}
    results = sequences.forward(chunks)
    for (seq_ids, rows), chunk, result in zip(groups.items(), chunks, results, strict=True):
        logits.update(
            zip((rows[index] for index in chunk.outputs), result.values.copy(), strict=True)
        )
        for other in seq_ids[1:]:
            sequences.fork(seq_ids[0], other)
    return logits
