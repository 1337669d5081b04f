"""Edges that another library holds: a pandas DataFrame or a NetworkX graph."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fusedmm._core.aliases import Array

from .columns import chosen_places, find_columns, weight_among
from .edges import Edges, weight_fault
from .options import Account, Options
from .spellings import tidied
from .tables import SAMPLE_LINES


def frame_edges(frame: pd.DataFrame, options: Options, account: Account) -> Edges:
    """Return the edges of a DataFrame that has one in each row."""
    if frame.shape[1] < 2:
        raise ValueError(f"the table has {frame.shape[1]} columns; expected a source and a target")
    is_unnamed = list(frame.columns) == list(range(frame.shape[1]))
    names = [] if is_unnamed and len(frame) else list(map(str, frame.columns))
    sample = frame.head(SAMPLE_LINES).astype(object)
    body = [list(map(str, row)) for row in sample.where(sample.notna(), "").to_numpy().tolist()]
    columns = find_columns(names, body, options, account)
    account.note(columns.describe())
    pair = frame.iloc[:, [columns.source, columns.target]]
    ids = (
        pair.to_numpy()
        if pair.dtypes.nunique() == 1 and pair.dtypes.iloc[0].kind in "iuf"
        else pair.astype(object).to_numpy()
    )
    numbers, nodes = pd.factorize(ids.ravel())
    if (numbers < 0).any():
        raise ValueError(f"row {int((numbers < 0).argmax()) // 2} lacks a node; expected two")
    edges = Edges(numbers.astype(np.int32).reshape(-1, 2), None, nodes.tolist())
    if columns.weight is not None:
        edges.weights = _weights(frame.iloc[:, columns.weight], "row")
    if columns.direction is not None and not options.directed:
        kinds = frame.iloc[:, columns.direction].astype(str).str.casefold()
        edges.is_arc = (kinds == "directed").to_numpy(bool)
    if names:
        edges.sides = names[columns.source], names[columns.target]
    return edges


def networkx_edges(graph: Any, options: Options, account: Account) -> Edges:
    """Return the edges of a NetworkX graph.

    Its nodes keep their order, isolated ones too. An edge that lacks the weight weighs 1.
    """
    numbers = {node: number for number, node in enumerate(graph)}
    triples = list(graph.edges(data=True))
    ends = np.array([(numbers[u], numbers[v]) for u, v, _ in triples], np.int32).reshape(-1, 2)
    values = [attributes for *_, attributes in triples]
    numeric = {k for each in values for k, v in each.items() if np.dtype(type(v)).kind in "iuf"}
    defaults = graph.graph.get("edge_default", {})
    weights = attribute_weights(values, defaults, numeric | set(defaults), options, account)
    return Edges(ends, weights, list(numbers), graph.is_directed())


def attribute_weights(
    values: Sequence[Mapping[Any, object]],
    defaults: Mapping[Any, object],
    numeric: Collection[Any],
    options: Options,
    account: Account,
) -> Array | None:
    """Return the weights among the edges' attributes. An edge that lacks its own weighs 1."""
    keys = list(dict.fromkeys([*defaults, *(key for each in values for key in each)]))
    names = ["source", "target", *map(str, keys)]
    if options.columns is None:
        places = [place for place, key in enumerate(keys, 2) if key in numeric]
        whole = [place for place in places if all(keys[place - 2] in each for each in values)]
        place = weight_among(names, places, whole, account)
    else:
        place = next(iter(chosen_places(options.columns, names, len(names))[2:]), None)
    account.note("no weights" if place is None else f"weights in the attribute {names[place]!r}")
    if place is None:
        return None
    key = keys[place - 2]
    weights = [each.get(key, defaults.get(key, 1)) for each in values]
    return _weights(pd.Series(weights, dtype=object), "edge")


def by_distinct_names(edges: Edges, names: Sequence[object]) -> Edges:
    """Let the nodes go by these names, if each has one and no two are alike."""
    texts = list(map(str, names))
    if None not in names and len(set(texts)) == len(texts):
        edges.nodes = texts
    return edges


def _weights(column: pd.Series, place: str) -> Array:
    numbers = np.full(len(column), np.nan)
    if column.dtype.kind not in "mM":  # times would count as nanoseconds
        numbers = pd.to_numeric(column, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    with np.errstate(over="ignore"):
        weights = numbers.astype(np.float32)
    if not np.isfinite(weights).all():
        at = int(np.isfinite(weights).argmin())
        wrong = None if column.isna().iloc[at] else column.iloc[at]
        raise ValueError(f"{place} {at} has {weight_fault(wrong)}")
    return weights


class _Shown(str):
    node: Any


def with_tidy_objects(edges: Edges, options: Options, account: Account) -> Edges:
    """Apply `tidied` to nodes that are the caller's objects, judging them as they print."""
    shown = list(map(_Shown, edges.nodes))
    for text, node in zip(shown, edges.nodes, strict=True):
        text.node = node
    edges = tidied(dataclasses.replace(edges, nodes=shown), options, account, True)
    return dataclasses.replace(edges, nodes=[text.node for text in edges.nodes])


def with_text_labels(edges: Edges) -> Edges:
    """Turn the nodes into text, as a file's are.

    Values that read alike, as 1 and "1", become one.
    """
    texts = [str(int(n) if isinstance(n, float) and n.is_integer() else n) for n in edges.nodes]
    numbers, names = pd.factorize(np.array(texts, object))
    edges.ends, edges.nodes = numbers.astype(np.int32)[edges.ends], names.tolist()
    return edges
