"""Numbers the rows of an edge list as its pieces are parsed, in memory that follows the graph."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pandas as pd

from fusedmm._core.aliases import Array
from fusedmm._core.threads import default_threads
from fusedmm._kernels.graph.edges import Numbering

from .edges import Edges
from .options import Options
from .tables import Parser, Rows
from .text import Piece

_FIRST_LOOK = 2**21  # rows, before the first look for repeats


def collect(pieces: Iterable[Piece], parser: Parser, options: Options) -> Edges:
    """Parse all the pieces, and return their numbered edges. The file's first edge stays first."""
    names, parts, rows, look = _Names(), [], 0, _FIRST_LOOK
    for ids, weights, is_arc in _parsed(pieces, parser):
        if weights is None and options.duplicates == "sum":
            weights = np.ones(len(ids), np.float32)
        parts.append(Edges(names.number(ids), weights, [], is_arc))
        rows += len(ids)
        if rows > look and is_arc is None:
            if _mostly_repeat(parts):
                parts = _without_repeats(_joined(parts, range(names.count)), options)
            rows = sum(len(part.ends) for part in parts)
            look = max(2 * rows, _FIRST_LOOK)
    parser.commas.check()
    return _joined(parts, names.all())


def _parsed(pieces: Iterable[Piece], parser: Parser) -> Iterator[Rows]:
    """Parse the pieces on threads, and yield their rows in order.

    Unlike `Executor.map`, this reads only a few pieces ahead.
    """
    threads = default_threads()
    waiting: collections.deque[Future[Rows]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for piece in pieces:
            waiting.append(pool.submit(parser.parse, piece))
            if len(waiting) > threads + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()


class _Names:
    """Numbers ids by first appearance: as bytes, whose width may grow, or at last as strings."""

    def __init__(self) -> None:
        self.numbering, self.width = Numbering(1), 8
        self.strings: dict[str, int] | None = None

    @property
    def count(self) -> int:
        return self.numbering.count if self.strings is None else len(self.strings)

    def all(self) -> list[str]:
        if self.strings is not None:
            return list(self.strings)
        letters = self.numbering.names().view(np.uint8)
        is_kept = letters != 0
        is_kept[:, -1] = True  # one zero after each name
        return bytes(letters[is_kept].data).decode().split("\0")[:-1]

    def number(self, ids: Array) -> Array:
        if ids.dtype == object and self.strings is None:
            self.strings = {name: number for number, name in enumerate(self.all())}
        if (strings := self.strings) is not None:
            places, names = pd.factorize(
                (ids if ids.dtype == object else np.char.decode(ids, "utf-8"))
                .astype(object)
                .ravel()
            )
            numbers = [strings.setdefault(name, len(strings)) for name in names.tolist()]
            ends: Array = np.array(numbers, np.int32)[places]
            return ends.reshape(-1, 2)
        if ids.itemsize > self.width:
            known = self.numbering.names().view(f"S{self.width}")
            self.numbering, self.width = Numbering(ids.itemsize // 8), ids.itemsize
            self._number_bytes(known)
        return self._number_bytes(ids).reshape(-1, 2)

    def _number_bytes(self, ids: Array) -> Array:
        words = ids.astype(f"S{self.width}", copy=False).view(np.uint64)
        return self.numbering.number(words.reshape(-1, self.width // 8))


def _joined(parts: list[Edges], nodes: Iterable[object]) -> Edges:
    weights, is_arc = (
        None
        if getattr(parts[0], name) is None
        else np.concatenate([getattr(p, name) for p in parts])
        for name in ("weights", "is_arc")
    )
    repeats, conflicts = sum(p.repeats for p in parts), sum(p.conflicts for p in parts)
    return Edges(
        np.concatenate([p.ends for p in parts]), weights, list(nodes), is_arc, repeats, conflicts
    )


def _mostly_repeat(parts: list[Edges]) -> bool:
    """Estimate whether most rows repeat an edge, from all the rows of one edge in 256."""
    keys = (part.ends.view(np.uint64).ravel() for part in parts)
    sample = np.concatenate([key[key * np.uint64(0x9E3779B97F4A7C15) < 2**56] for key in keys])
    return 3 * len(pd.unique(sample)) <= len(sample)


def _without_repeats(edges: Edges, options: Options) -> list[Edges]:
    """Merge the repeats, and return the first edge and the others as two parts."""
    ends, weights = edges.ends, edges.weights
    first = Edges(ends[:1].copy(), None if weights is None else weights[:1].copy(), [])
    edges.ends = ends[1:] if options.directed or options.bipartite else np.sort(ends[1:], axis=1)
    edges.weights = None if weights is None else weights[1:]
    A = edges.merged(dataclasses.replace(options, directed=True)).tocoo()
    edges.ends = np.column_stack([A.row, A.col]).astype(np.int32, copy=False)
    edges.weights = None if weights is None else A.data.copy()
    return [first, edges]
