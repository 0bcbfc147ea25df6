"""Which tokens each rank holds, and which blocks of attention lie between two ranks. It is all known on the host."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._attention.mask import FULL, Band


class Run(NamedTuple):
    """Neighbouring tokens of one document, on one rank."""

    positions: range
    """They count from the start of the whole sequence."""
    first_row: int

    def rows(self, positions: range) -> range:
        shift = self.first_row - self.positions.start
        return range(positions.start + shift, positions.stop + shift)


class Layout(NamedTuple):
    documents: tuple[int, ...]
    ranks: int
    balanced: bool

    @classmethod
    def of(cls, length: int, documents: Sequence[int] | None, ranks: int, balanced: bool) -> Layout:
        """`length` is that of the whole sequence."""
        if documents is None:
            return cls((length,), ranks, balanced)
        try:
            lengths = tuple(map(operator.index, documents))
        except TypeError:
            raise TypeError(f"documents must be a list of lengths, got {documents!r:.80}") from None
        if sum(lengths) != length or min(lengths, default=0) < 0:
            raise ValueError(f"documents must be lengths that add up to all {length} tokens, got {lengths!r:.80}")
        return cls(lengths, ranks, balanced)

    def _balanced_spans(self, rank: int) -> Iterator[list[range]]:
        """A document is cut into twice as many runs as there are ranks, and a rank gets one from each end.

        The tokens that do not divide go to the ranks in turn, through all the documents, so all ranks get as many.
        """
        start = 0
        for length in self.documents:
            each, spare = divmod(length, self.ranks)
            shares = [each + ((other - start) % self.ranks < spare) for other in range(self.ranks)]
            early = start + sum(share // 2 for share in shares[:rank])
            late = start + length - sum(share - share // 2 for share in shares[:rank])
            own = shares[rank]
            yield [range(early, early + own // 2), range(late - (own - own // 2), late)]
            start += length

    def _plain_spans(self, rank: int) -> Iterator[list[range]]:
        each = sum(self.documents) // self.ranks
        for start, end in itertools.pairwise(itertools.accumulate(self.documents, initial=0)):
            yield [_overlap(range(start, end), rank * each, (rank + 1) * each)]

    def runs(self, rank: int) -> list[list[Run]]:
        """Each document has as many runs on each rank, which may be empty."""
        runs: list[list[Run]] = []
        row = 0
        for spans in self._balanced_spans(rank) if self.balanced else self._plain_spans(rank):
            runs.append([])
            for span in spans:
                runs[-1].append(Run(span, row))
                row += len(span)
        return runs

    def positions(self, rank: int) -> list[range]:
        return [run.positions for runs in self.runs(rank) for run in runs]


def _overlap(span: range, start: int | None, stop: int | None) -> range:
    start = span.start if start is None else max(span.start, start)
    stop = span.stop if stop is None else min(span.stop, stop)
    return range(start, max(start, stop))


def _blocks(queries: range, keys: range, band: Band) -> Iterator[tuple[Band, range, range]]:
    """Cuts the attention between two runs into blocks whose band does not depend on where the runs lie.

    Each band is aligned at its block's top left.
    """
    left, right, _ = band
    if queries == keys:
        yield band, queries, keys
    elif keys.stop <= queries.start:
        first_to_miss_a_key = queries.stop if left is None else keys.start + left + 1
        yield FULL, _overlap(queries, None, first_to_miss_a_key), keys
        if left is not None:
            rest = _overlap(queries, first_to_miss_a_key, keys.stop + left)
            yield Band(left=0), rest, _overlap(keys, rest.start - left, None)
    else:
        first_missed_key = keys.stop if right is None else queries.start + right + 1
        yield FULL, queries, _overlap(keys, None, first_missed_key)
        if right is not None:
            rest = _overlap(keys, first_missed_key, queries.stop + right)
            yield Band(right=0), _overlap(queries, rest.start - right, None), rest


class Blocks(NamedTuple):
    """Blocks that one call of attention computes. No two of them share a row of queries or of keys."""

    band: Band
    queries: list[range]
    keys: list[range]


def blocks_between(layout: Layout, band: Band, rank: int, key_rank: int) -> list[Blocks]:
    """Returns what the queries of one rank see of another's keys, by their rows on those ranks."""
    calls: dict[tuple[int, int, Band], Blocks] = {}
    for query_runs, key_runs in zip(layout.runs(rank), layout.runs(key_rank), strict=True):
        for (i, of_queries), (j, of_keys) in itertools.product(enumerate(query_runs), enumerate(key_runs)):
            for own_band, queries, keys in _blocks(of_queries.positions, of_keys.positions, band):
                if queries and keys:
                    call = calls.setdefault((i, j, own_band), Blocks(own_band, [], []))
                    call.queries.append(of_queries.rows(queries))
                    call.keys.append(of_keys.rows(keys))
    return list(calls.values())
