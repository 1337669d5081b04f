"""Numbered edges, as every reader but those of matrices gives them, and the matrix they make."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import scipy.sparse

from fusedmm._core.aliases import Array
from fusedmm._core.forks import between_forks
from fusedmm._core.threads import default_threads
from fusedmm._kernels.graph.edges import edges_by_row

from . import vocabulary
from .options import MERGINGS, Account, Options

Graph = tuple[scipy.sparse.csr_array, list[Any]]


@dataclasses.dataclass
class Edges:
    ends: Array  # (edges, 2), int32
    weights: Array | None  # float32
    nodes: list[Any]
    is_arc: Array | bool | None = None  # what the file says of each edge, or of all, if anything
    repeats: int = 0  # that have been merged already
    conflicts: int = 0  # those among them whose weights differed
    sides: tuple[str, str] | None = None  # the names of the two columns
    is_bipartite: bool = False  # by the file's word

    def only(self, selection: Array | slice) -> "Edges":
        """Return the selected edges, and the nodes that they have."""
        weights = None if self.weights is None else self.weights[selection]
        is_arc = self.is_arc[selection] if isinstance(self.is_arc, np.ndarray) else self.is_arc
        return dataclasses.replace(self, weights=weights, is_arc=is_arc).renumbered(
            self.ends[selection]
        )

    def renumbered(self, ends: Array) -> "Edges":
        """Return the edges with these ends, and with their nodes in order of first appearance."""
        numbers, nodes = _by_appearance(ends.ravel(), self.nodes)
        return dataclasses.replace(self, ends=numbers.reshape(-1, 2), nodes=nodes)

    def is_directed(self, options: Options) -> bool:
        if self.is_arc is None or options.directed is False:
            return bool(options.directed)
        return bool(np.any(self.is_arc))

    def merged(self, options: Options) -> scipy.sparse.csr_array:
        """Return the matrix with repeated edges merged, and update the counts of repeats."""
        ends, weights, directed = self.ends, self.weights, self.is_directed(options)
        if directed and isinstance(self.is_arc, np.ndarray) and not self.is_arc.all():
            copies = 1 + (~self.is_arc & (ends[:, 0] != ends[:, 1]))
            ends, weights = (
                ends.repeat(copies, 0),
                None if weights is None else weights.repeat(copies),
            )
            mirrors = copies.cumsum()[copies > 1] - 1
            ends[mirrors] = ends[mirrors, ::-1]
        size, merging = len(self.nodes), MERGINGS.index(options.duplicates or "last")
        if len(ends) == 0:
            return scipy.sparse.csr_array((size, size), dtype=np.float32)  # type: ignore[return-value]
        with ThreadPoolExecutor(default_threads()) as pool:
            data, indices, indptr, repeats, conflicts = edges_by_row(
                ends, weights, size, directed, merging, pool
            )
        self.repeats, self.conflicts = self.repeats + repeats, self.conflicts + conflicts
        A: scipy.sparse.csr_array = scipy.sparse.csr_array((data, indices, indptr), (size, size))
        return A


def _by_appearance(numbers: Array, nodes: list[Any]) -> tuple[Array, list[Any]]:
    with between_forks():
        import pandas as pd  # here, so that `import fusedmm` needs no pandas

    new, old = pd.factorize(numbers)
    return new.astype(np.int32), [nodes[number] for number in old.tolist()]


def two_sided(edges: Edges, has_own_objects: bool) -> Edges:
    """Number the sources and then the targets as separate nodes, even where they share an id."""
    (rows, sources), (columns, targets) = (_by_appearance(e, edges.nodes) for e in edges.ends.T)
    ends = np.column_stack([rows, columns + np.int32(len(sources))])
    sides = edges.sides if edges.sides and len(set(edges.sides)) == 2 else ("source", "target")
    nodes = sources + targets if has_own_objects else told_apart(sources, targets, sides)
    return dataclasses.replace(edges, ends=ends, nodes=nodes)


def doubt_sides(edges: Edges, account: Account) -> None:
    """Record a doubt if the columns name two kinds of thing, yet share an id.

    That happens by accident when each kind is numbered from 0 or 1.
    """
    if edges.sides is None or not vocabulary.are_two_kinds(*edges.sides):
        return
    is_source = np.zeros(len(edges.nodes), bool)
    is_source[edges.ends[:, 0]] = True
    if (shared := is_source[edges.ends[:, 1]]).any():
        node = edges.nodes[edges.ends[shared.argmax(), 1]]
        guess = "{!r} and {!r} both have the id {!r}, which was read as one node"
        account.doubt(guess.format(*edges.sides, node), "bipartite")


def told_apart(rows: list[str], columns: list[str], sides: tuple[str, str]) -> list[str]:
    """Join the two sides' labels, prefixing each with its side's name if any are shared."""
    if set(rows).isdisjoint(columns):
        return rows + columns
    return [
        f"{side}:{node}"
        for side, labels in zip(sides, (rows, columns), strict=True)
        for node in labels
    ]


def as_graph(edges: Edges, options: Options, account: Account) -> Graph:
    """Return the edges' matrix and nodes, and note what became of repeated edges."""
    A, directed = edges.merged(options), edges.is_directed(options)
    account.note("directed" if directed else "undirected")
    fate = {"sum": "added up", "max": "merged by their maximum"}.get(
        options.duplicates or "", "merged"
    )
    account.count(edges.repeats, "repeated edge", fate)
    if edges.conflicts and options.duplicates is None:
        guess = "an edge came again with another weight, and the last was kept"
        arcs = "" if directed else "; or directed (--directed), if u v is not v u"
        account.doubt(guess, "duplicates", f"to last, sum or max{arcs}")
    if options.duplicates == "sum" and not np.isfinite(A.data).all():
        raise ValueError("the weights of a repeated edge add up to more than float32 holds")
    return A, edges.nodes


def weight_fault(weight: object) -> str:
    """Describe a weight that is missing or cannot be read, for an error message."""
    fault = "no weight" if weight is None or weight != weight else f"the weight {str(weight)!r:.60}"
    return (
        f"{fault}; expected a number that float32 holds. To read only the nodes, set columns "
        "(--columns) to those two"
    )
