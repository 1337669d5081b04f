"""Checks and numbers the rows of an edge list in pieces, so that memory follows the graph."""

import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._core.threads import default_threads
from fusedmm._kernels.graph.fields import Flag, Numbering

from .columns import Columns
from .edges import Edges, weight_fault
from .numbers import Numbers
from .options import Options, setting
from .tables import OPEN_QUOTE, Block, Table

_FIRST_LOOK = 2**21  # rows, before the first look for repeats


@dataclasses.dataclass
class Collector:
    """Reads the edges below a table's header."""

    table: Table
    columns: Columns
    last_header_line: int
    is_edge: Callable[[Block, int], bool]  # is asked of each marked line
    numbers: Numbers
    options: Options

    def collect(self) -> tuple[Edges, int]:
        """Return the edges, and how many stand above the first line that has no mark.

        Those and that line's edge stay first, whatever repeats are merged.
        """
        numbering, parts, opening, rows, look = Numbering(), list[Edges](), 0, 0, _FIRST_LOOK
        for block in _read_ahead(self.table.blocks()):
            part, lines = self._edges(block, numbering)
            parts.append(part)
            opening += int(lines.searchsorted(self.table.head.line))
            rows += len(lines)
            if rows > max(look, opening + 1) and part.is_arc is None:
                if _mostly_repeat(parts):
                    parts = self._without_repeats(_joined(parts), opening + 1, numbering.count)
                rows = sum(len(part.ends) for part in parts)
                look = max(2 * rows, _FIRST_LOOK)
        return dataclasses.replace(_joined(parts), nodes=numbering.names()), opening

    def _edges(self, block: Block, numbering: Numbering) -> tuple[Edges, Array]:
        """Return a block's edges, and their lines."""
        columns, rows = self.columns, self._rows(block)
        ids = _fields(block, rows, columns.source, columns.target)
        is_empty = ids[..., 0] == ids[..., 1]
        if is_empty.any():
            is_blank = is_empty.all(1)
            if columns.weight is not None:
                is_blank &= np.ptp(_fields(block, rows, columns.weight)[:, 0], axis=1) == 0
            _refuse(block, rows, is_empty.any(1) & ~is_blank, "lacks a node; expected two")
            rows, ids = rows[~is_blank], ids[~is_blank]
        weights = None
        if columns.weight is not None:
            weights, is_kept = self._weights(block, rows, columns.weight)
            rows, ids = (rows, ids) if is_kept is None else (rows[is_kept], ids[is_kept])
        elif self.options.duplicates == "sum":
            weights = np.ones(len(rows), np.float32)
        edges = Edges(numbering.number(block.text, ids.reshape(-1, 2)).reshape(-1, 2), weights, [])
        if columns.direction is not None:
            starts, ends = _fields(block, rows, columns.direction)[:, 0].T
            edges.is_arc = (np.frombuffer(block.text, np.uint8)[starts] | 32 == ord("d")) & (
                starts < ends
            )
        return edges, block.lines[rows]

    def _rows(self, block: Block) -> Array:
        """Return the numbers of the records that are to be edges, once their shapes are checked."""
        columns, is_kept = self.columns, block.lines > self.last_header_line
        for row in np.flatnonzero(block.flags).tolist() if block.flags.any() else ():
            if block.flags[row] & Flag.MARKED:
                is_kept[row] = is_kept[row] and self.is_edge(block, row)
            elif is_kept[row]:
                line, fields, _ = block.record(row)
                ends = fields[columns.source :][:1] + fields[columns.target :][:1]
                if "\n" in "".join(ends):
                    raise ValueError(f"line {line} {OPEN_QUOTE}")
        rows = np.flatnonzero(is_kept)
        if (
            columns.width is not None
            and (counts := np.diff(block.firsts)).max(initial=0) > columns.width
        ):
            fault = (
                f"has more than {columns.width} fields; quote names that hold the delimiter, "
                f"{setting('columns')} to those that count, or format (--format) if it is no "
                "edge list"
            )
            _refuse(block, rows, counts[rows] > columns.width, fault)
        return rows

    def _weights(self, block: Block, rows: Array, place: int) -> tuple[Array, Array | None]:
        """Return the weights, and which rows are kept unless all are."""
        bounds = _fields(block, rows, place)[:, 0]
        numbers = self.numbers.parse(block.text, bounds, lambda k: int(block.lines[rows[k]]))
        with np.errstate(over="ignore"):
            weights = numbers.astype(np.float32)
        is_kept = np.isfinite(weights)
        for row in rows[~is_kept].tolist():
            line, fields, _ = block.record(row)
            if fields != self.columns.names:  # which come again in files that were joined
                raise ValueError(
                    f"line {line} has {weight_fault((fields[place:] or [''])[0] or None)}"
                )
        return (weights, None) if is_kept.all() else (weights[is_kept], is_kept)

    def _without_repeats(self, edges: Edges, leading: int, nodes: int) -> list[Edges]:
        """Merge the repeats of all but the leading edges, and return the two parts."""
        options, weights = self.options, edges.weights
        first = Edges(
            edges.ends[:leading].copy(), None if weights is None else weights[:leading].copy(), []
        )
        edges.ends, edges.nodes = edges.ends[leading:], [None] * nodes
        edges.weights = None if weights is None else weights[leading:]
        if options.duplicates == "last" and not (options.directed or options.bipartite):
            edges.ends = np.sort(edges.ends, axis=1)
        A = edges.merged(True, options.duplicates)[0].tocoo()
        edges.ends = np.column_stack([A.row, A.col]).astype(np.int32, copy=False)
        edges.weights = None if weights is None else A.data.copy()
        return [first, edges]


def _read_ahead(blocks: Iterator[Block]) -> Iterator[Block]:
    """Decode and split the next block on another thread, while the caller numbers this one."""
    if default_threads() == 1:
        yield from blocks
        return
    with ThreadPoolExecutor(1) as pool:
        block = next(blocks, None)
        while block is not None:
            coming = pool.submit(next, blocks, None)
            yield block
            block = coming.result()


def _fields(block: Block, rows: Array, *places: int) -> Array:
    """Return the bounds of these fields of each record. One that a record lacks is empty."""
    counts = np.diff(block.firsts)
    width = int(counts[0]) if len(counts) else 0
    whole = block.bounds.view(np.int64)
    if len(rows) == len(counts) and width > max(places) and (counts == width).all():
        picked = whole.reshape(-1, width)
        picked = picked if places == tuple(range(width)) else picked.take(places, 1)
    else:
        wanted = block.firsts[rows, None] + np.array(places)
        picked = np.append(whole, 0)[np.where(wanted < block.firsts[rows + 1, None], wanted, -1)]
    bounds: Array = picked.view(np.int32).reshape(-1, len(places), 2)
    return bounds


def _refuse(block: Block, rows: Array, is_bad: Array, fault: str) -> None:
    if is_bad.any():
        raise ValueError(f"line {block.lines[rows[is_bad.argmax()]]} {fault}")


def _joined(parts: list[Edges]) -> Edges:
    ends, weights, is_arc = (
        None
        if getattr(parts[0], name) is None
        else np.concatenate([getattr(p, name) for p in parts])
        for name in ("ends", "weights", "is_arc")
    )
    assert ends is not None
    return Edges(ends, weights, [], is_arc, sum(part.repeats for part in parts))


def _mostly_repeat(parts: list[Edges]) -> bool:
    """Estimate whether most rows repeat an edge, from all the rows of one edge in 256."""
    keys = (part.ends.view(np.uint64).ravel() for part in parts)
    sample = np.concatenate([key[key * np.uint64(0x9E3779B97F4A7C15) < 2**56] for key in keys])
    return 3 * len(np.unique(sample)) <= len(sample)
