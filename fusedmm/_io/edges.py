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
    sides: tuple[str, str] | None = None  # the names of the two columns
    is_bipartite: bool = False  # by the file's word
    duplicates: str | None = None  # likewise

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

    def merged(self, directed: bool, duplicates: str | None) -> tuple[Any, int]:
        """Return the matrix with repeats merged, and the count of edges whose mirrors differ."""
        size, weights = len(self.nodes), self.weights
        if len(self.ends) == 0:
            return scipy.sparse.csr_array((size, size), dtype=np.float32), 0
        duplicates = duplicates or ("last" if weights is None else None)
        merging = len(MERGINGS) if duplicates is None else MERGINGS.index(duplicates)
        with ThreadPoolExecutor(default_threads()) as pool:
            *arrays, repeats, conflicts = edges_by_row(
                self.ends, weights, size, directed, merging, pool
            )
        self.repeats += repeats
        return scipy.sparse.csr_array(tuple(arrays), (size, size)), conflicts

    def as_arcs(self, duplicates: str | None) -> "Edges":
        """Return a graph of arcs and edges with each edge as two arcs."""
        assert isinstance(self.is_arc, np.ndarray)
        is_arc, weights = self.is_arc, self.weights
        both = Edges(self.ends[~is_arc], None if weights is None else weights[~is_arc], self.nodes)
        entries = both.merged(False, duplicates)[0].tocoo()
        ends = np.vstack([self.ends[is_arc], np.column_stack([entries.row, entries.col])])
        if weights is not None:
            weights = np.concatenate([weights[is_arc], entries.data])
        return Edges(ends.astype(np.int32), weights, self.nodes, True, self.repeats + both.repeats)


def _by_appearance(numbers: Array, nodes: list[Any]) -> tuple[Array, list[Any]]:
    with between_forks():
        import pandas as pd  # here, so that `import fusedmm` needs no pandas

    new, old = pd.factorize(numbers)
    return new.astype(np.int32), [nodes[number] for number in old.tolist()]


def with_sides(edges: Edges, has_own_objects: bool, options: Options, account: Account) -> Edges:
    """Keep the sources apart from the targets, if the caller, the file or its header says so."""
    kinds = vocabulary.sides(*edges.sides) if edges.sides else None
    is_bipartite = edges.is_bipartite or bool(kinds and kinds[1])
    if options.bipartite is not None:
        is_bipartite = options.bipartite
    elif kinds and not is_bipartite and (shared := _shared_id(edges)) is not None:
        guess = "{!r} and {!r} both have the id {!r}, which was read as two nodes"
        account.doubt(guess.format(*kinds[0], edges.nodes[shared]), "bipartite")
        is_bipartite = True
    if not is_bipartite:
        return edges
    account.note("bipartite")
    (rows, sources), (columns, targets) = (_by_appearance(e, edges.nodes) for e in edges.ends.T)
    ends = np.column_stack([rows, columns + np.int32(len(sources))])
    sides = kinds[0] if kinds else edges.sides
    sides = sides if sides and len(set(sides)) == 2 else ("source", "target")
    nodes = sources + targets if has_own_objects else told_apart(sources, targets, sides)
    return dataclasses.replace(edges, ends=ends, nodes=nodes)


def _shared_id(edges: Edges) -> int | None:
    is_source = np.zeros(len(edges.nodes), bool)
    is_source[edges.ends[:, 0]] = True
    shared = is_source[edges.ends[:, 1]]
    return int(edges.ends[shared.argmax(), 1]) if shared.any() else None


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
    duplicates, is_arc, repeats = (
        options.duplicates or edges.duplicates,
        edges.is_arc,
        edges.repeats,
    )
    is_stated = is_arc is not None or options.directed is not None
    directed = bool(
        options.directed if is_arc is None or options.directed is False else np.any(is_arc)
    )
    if directed and isinstance(is_arc, np.ndarray) and not is_arc.all():
        edges = edges.as_arcs(duplicates)
    A, conflicts = edges.merged(directed, duplicates)
    if conflicts and not is_stated:
        account.note("an edge's two directions differ in weight")
        edges.repeats, directed = repeats, True
        A = edges.merged(directed, duplicates)[0]
    account.note("directed" if directed else "undirected")
    fates = {"sum": "added up", "max": "merged by their maximum", "last": "merged"}
    fate = fates[duplicates or ("last" if edges.weights is None else "sum")]
    account.count(edges.repeats, "repeated edge", fate)
    if edges.repeats and not np.isfinite(A.data).all():
        raise ValueError("the weights of a repeated edge add up to more than float32 holds")
    return A, edges.nodes


def weight_fault(weight: object) -> str:
    """Describe a weight that is missing or cannot be read, for an error message."""
    fault = "no weight" if weight is None or weight != weight else f"the weight {str(weight)!r:.60}"
    return (
        f"{fault}; expected a number that float32 holds. To read only the nodes, set columns "
        "(--columns) to those two"
    )
