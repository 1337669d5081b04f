"""The classes that a file gives the nodes, and how well an embedding predicts them."""

import dataclasses
import io
import warnings
from pathlib import Path

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._graphs.files import dialect
from fusedmm._graphs.files.access import as_text, errors_naming, read_content

_NODE_NAMES = ("node", "nodeid", "id", "vertex", "name", "label")
_CLASS_NAMES = ("class", "category", "group", "community", "cluster", "label", "labels", "type")
TRAINED_SHARE, SPLITS = 0.25, 5


@dataclasses.dataclass(frozen=True)
class Classes:
    """Node `nodes[k]` is in class `classes[k]`. A node may be in several, or in none."""

    names: list[str]
    nodes: Array
    classes: Array
    strangers: int = 0  # lines about nodes that the graph lacks

    def joined(self, count: int) -> list[str]:
        """The classes of each of that many nodes, with semicolons between them."""
        names: list[list[str]] = [[] for _ in range(count)]
        for node, number in zip(self.nodes, self.classes, strict=True):
            names[node].append(self.names[number])
        return [";".join(own) for own in names]


def read_classes(path: Path, nodes: list[str], encoding: str) -> Classes:
    with errors_naming(path):
        content = read_content(path)
        if content.startswith(b"\x93NUMPY"):
            try:
                found = _from_array(np.load(io.BytesIO(content)), nodes)
            except EOFError as error:
                raise ValueError(f"the .npy file is damaged: {error}") from error
        else:
            found = _from_text(as_text(content, encoding), nodes)
        if not len(found.nodes):
            raise ValueError("it gives no node of the graph a class")
        return found


def _grouped(pairs: list[tuple[int, str]], strangers: int = 0) -> Classes:
    names = sorted({name for _, name in pairs}, key=lambda n: (len(n) * n.isdecimal(), n))
    numbers = {name: number for number, name in enumerate(names)}
    table = np.array([(node, numbers[name]) for node, name in dict.fromkeys(pairs)], np.int64)
    nodes, classes = table.reshape(-1, 2).T
    return Classes(names, nodes, classes, strangers)


def _rows_by_id(count: int, nodes: list[str]) -> list[int]:
    """For classes that come without ids: the row that belongs to each node."""
    for first in (0, 1):
        rows = {str(first + row): row for row in range(count)}
        if all(node in rows for node in nodes):
            return [rows[node] for node in nodes]
    raise ValueError(
        f"it has {count:,} rows and no ids, which needs nodes numbered from 0 or 1 up to that; "
        "expected a node and its class on each line"
    )


def _from_array(array: Array, nodes: list[str]) -> Classes:
    if array.ndim == 2 and array.shape[1] > 1 and np.isin(array, (0, 1)).all():
        members, classes = np.nonzero(array[_rows_by_id(len(array), nodes)])
        return _grouped(list(zip(members.tolist(), map(str, classes.tolist()), strict=True)))
    if array.ndim == 0 or array.size != len(array):
        raise ValueError(
            f"it has shape {array.shape}; expected a class for each node, or 0s and 1s"
        )
    names = map(str, array.ravel()[_rows_by_id(len(array), nodes)].tolist())
    return _grouped([pair for pair in enumerate(names) if pair[1] not in ("-1", "-1.0", "nan", "")])


def _from_text(text: str, nodes: list[str]) -> Classes:
    _, text = dialect.split_comments(text)
    lines = list(dialect.records(io.StringIO(text), dialect.find_delimiter(text)))
    for number, fields in lines:
        if any("\n" in field for field in fields):
            raise ValueError(f"line {number} has a quote that stays open past its end")
    table = [fields for _, fields in lines]
    if all(len(fields) == 1 for fields in table):
        return _from_array(np.array([fields[0] for fields in table], str), nodes)

    rows = {node: row for row, node in enumerate(nodes)}
    node_place, class_places = 0, slice(1, None)
    named_class = dialect.place_of(_CLASS_NAMES, table[0])
    if named_class is not None and table[0][0] not in rows:
        header, *table = table
        others = [*header[:named_class], "", *header[named_class + 1 :]]
        node_place = dialect.place_of(_NODE_NAMES, others) or int(
            named_class == 0 and len(header) == 2
        )
        class_places = slice(
            named_class, named_class + 1 if len(header) > 2 or node_place else None
        )
    known = [fields for fields in table if len(fields) > node_place and fields[node_place] in rows]
    pairs = [(rows[f[node_place]], name) for f in known for name in f[class_places] if name]
    return _grouped(pairs, len(table) - len(known))


def check_scorable(classes: Classes) -> None:
    count = len(np.unique(classes.nodes))
    if len(classes.names) < 2 or count * TRAINED_SHARE < 1:
        raise ValueError(
            f"the labels put {count} nodes in {len(classes.names)} classes; "
            "scoring needs at least 4 nodes and 2 classes"
        )


def f1_scores(Z: Array, classes: Classes) -> tuple[float, float]:
    """Micro- and macro-F1 of one-vs-rest logistic regression, as means over random splits.

    Each test node is predicted as many classes as it has.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import f1_score

    labelled, rows = np.unique(classes.nodes, return_inverse=True)
    truth = np.zeros((len(labelled), len(classes.names)), bool)
    truth[rows, classes.classes] = True
    scores = []
    for seed in range(SPLITS):
        order = np.random.default_rng(seed).permutation(len(labelled))
        train, test = np.split(order, [int(len(order) * TRAINED_SHARE)])
        seen, unseen = (Z[labelled[part]].astype(np.float64) for part in (train, test))
        odds = np.empty(truth[test].shape)
        for number, members in enumerate(truth[train].T):
            if members.all() or not members.any():
                odds[:, number] = np.inf if members.all() else -np.inf
                continue
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)
                model = LogisticRegression(max_iter=1000).fit(seen, members)
            odds[:, number] = model.decision_function(unseen)
        ranks = (-odds).argsort(1).argsort(1)
        predicted = ranks < truth[test].sum(1, keepdims=True)
        scores.append(
            [
                f1_score(truth[test], predicted, average=a, zero_division=0)
                for a in ("micro", "macro")
            ]
        )
    micro, macro = np.mean(scores, axis=0)
    return float(micro), float(macro)
