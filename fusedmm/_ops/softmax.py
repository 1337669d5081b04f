"""The softmax over each row's edges."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fusedmm._core.dense import as_dense
from fusedmm._ir.expression import EDGE, ROW

from .operation import Differentiated, Gradients, Operation, Shape
from .walk import Walk


def _itself(s: Any) -> Any:
    return s


def _shifted_power(s: Any, top: Any) -> Any:
    return np.exp(s - np.where(top == -np.inf, 0, top))


def _share(s: Any, top: Any, total: Any) -> Any:
    return _shifted_power(s, top) / np.where(total == 0, 1, total)


@dataclasses.dataclass
class EdgeSoftmax(Operation):
    name, names, is_per_edge, saves_result = "edge_softmax", ("scores",), True, True

    def cache_key(self) -> Hashable:
        return self.name

    def checked(self, A: Any, given: Any) -> Sequence[Any]:
        scores = as_dense(given, "scores")
        if scores.ndim not in (1, 2) or scores.shape[0] != A.nnz:
            raise ValueError(
                f"scores has shape {scores.shape}; expected ({A.nnz},) or ({A.nnz}, h), "
                "one for each stored entry of A"
            )
        return (scores,)

    def row_shape(self, scores: Any) -> Shape:
        return tuple(scores.shape[1:])

    def definition(self, scores: Any) -> Walk:
        top = ROW, Walk(_itself, "max", [(EDGE, scores)])
        total = ROW, Walk(_shifted_power, "sum", [(EDGE, scores), top])
        return Walk(_share, "edges", [(EDGE, scores), top, total])

    def gradients(
        self, A: Differentiated, G: Any, result: Any, operands: Sequence[Any], wanted: list[bool]
    ) -> Gradients:
        return (A.apply(SoftmaxGradient(), G.shape[0], G, result),)

    def saves(self, wanted: list[bool]) -> list[bool]:
        return [False]


def _over_mean(g: Any, weight: Any, mean: Any) -> Any:
    return weight * (g - mean)


@dataclasses.dataclass
class SoftmaxGradient(Operation):
    """Computes the gradient of a softmax's scores from that of its weights."""

    name, names, features, is_per_edge = "softmax_gradient", ("G", "weights"), 2, True
    has_fused_gradient = False

    def cache_key(self) -> Hashable:
        return self.name

    def checked(self, A: Any, G: Any, weights: Any) -> Sequence[Any]:
        return G, weights

    def row_shape(self, G: Any, weights: Any) -> Shape:
        return tuple(G.shape[1:])

    def definition(self, G: Any, weights: Any) -> Walk:
        both = [(EDGE, G), (EDGE, weights)]
        return Walk(_over_mean, "edges", [*both, (ROW, Walk(np.multiply, "sum", both))])
