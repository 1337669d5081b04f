"""The built-in kernels as edge functions. Each checks its operands as its namesake does."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedmm._api.attention import as_scores, checked
from fusedmm._backends.cpu.codegen.requests import Request
from fusedmm._backends.cpu.launch import Score
from fusedmm._core.aliases import DType
from fusedmm._core.dense import as_features, check_same_width, edge_values
from fusedmm._core.dtypes import has_kernel, kernel_dtype
from fusedmm._core.pattern import SPMM_PATTERNS, Pattern
from fusedmm._ir.call import TracedCall
from fusedmm._ir.expression import COLUMN, EDGE, ROW, SHARED, Node
from fusedmm._ir.products import Reuse
from fusedmm._ops.stages import message_of

_MOST_TRACES = 256
_traces: dict[Any, tuple[Request, dict[Node, Any]]] = {}


@dataclasses.dataclass(slots=True)
class Job:
    """`fn` depends on nothing but its operands, so that its trace can be kept."""

    A: Any
    fn: Callable[..., Any]
    operands: list[tuple[int, Any]]
    how: str
    element: DType
    is_product: bool = False
    pattern: Pattern | None = None  # if the operands are X and Y, with A's own values or none

    def traced(self, takes_notes: bool = False) -> tuple[Request, dict[Node, Any]]:
        """The request, and each leaf's array."""
        arrays = [array for _, array in self.operands]
        forms = tuple((side, a.dtype, a.shape[side != SHARED :]) for side, a in self.operands)
        reuse = Reuse.of(self.A.shape, self.A.nnz)
        key = self.fn, forms, self.how, self.element, reuse, takes_notes
        if (found := _traces.get(key)) is None:
            numbered = [(side, [k]) for k, (side, _) in enumerate(self.operands)]
            call = TracedCall(
                self.A, self.fn, numbered, self.how, lambda given, _: arrays[given[0]]
            )
            places = {leaf: call.trace.given[leaf] or a for leaf, a in call.arrays.items()}
            if len(_traces) >= _MOST_TRACES:
                _traces.clear()
            found = _traces[key] = call.request(self.element, 0, takes_notes), places
        leaves = found[1].items()
        return found[0], {leaf: arrays[p[0]] if isinstance(p, list) else p for leaf, p in leaves}


def _element(features: dict[str, Any], **values: Any) -> DType:
    for name, array in features.items():
        if array is not None and not has_kernel(array.dtype):
            raise TypeError(f"{name} has dtype {array.dtype}; expected a floating dtype on a GPU")
    named = features | (values or {"": None})
    dtypes = (None if array is None else array.dtype for array in named.values())
    return kernel_dtype(tuple(named), *dtypes, values=len(values) or 1)


def _present(*operands: tuple[int, Any]) -> list[tuple[int, Any]]:
    return [operand for operand in operands if operand[1] is not None]


def _weighted(A: Any, weighted: bool, values: Any, heads: int | None = None) -> tuple[Any, Any]:
    """Own values are read in CSR's order."""
    weights = edge_values(A, weighted, values, heads)
    if values is not None:
        return A, weights
    return A.by_row(), None if weights is None else A.by_row().data


def _times(y: Any, weight: Any = 1) -> Any:
    return y * (weight[:, None] if np.ndim(weight) == 1 < y.ndim else weight)


def spmm(A: Any, X: Any, pattern: Pattern, weighted: bool, values: Any, name: str = "X") -> Job:
    x = as_features(X, name, A, 1, (1,) if name == "x" else (1, 2, 3))
    A, weights = _weighted(A, weighted, values, x.shape[1] if x.ndim > 1 else None)
    operands, element = _present((COLUMN, x), (EDGE, weights)), _element({name: x}, values=weights)
    is_product = pattern == SPMM_PATTERNS["sum"] and weights is A.data
    own = pattern if values is None else None
    return Job(A, _times, operands, pattern.aop.value, element, is_product, own)


def _dot(x: Any, y: Any, weight: Any = 1) -> Any:
    return (x * y).sum(-1) * weight


def edge_dot(
    A: Any, X: Any, Y: Any, weighted: bool = False, ndims: tuple[int, ...] = (2, 3)
) -> Job:
    x, y = as_features(X, "X", A, 0, ndims), as_features(Y, "Y", A, 1, ndims)
    check_same_width(x, y)
    weights = edge_values(A, weighted)
    element = _element({"X": x, "Y": y}, A=weights)
    return Job(A, _dot, _present((ROW, x), (COLUMN, y), (EDGE, weights)), "edges", element)


def fusedmm(A: Any, X: Any, Y: Any, pattern: Pattern, weighted: bool, values: Any) -> Job:
    x, y = None, as_features(Y, "Y", A, 1, (2,))
    if X is not None or pattern.reads_x:
        check_same_width(as_features(X, "X", A, 0, (2,)), y)
        x = X if pattern.reads_x else None
    A, weights = _weighted(A, weighted, values)
    element = _element({"X": x, "Y": y if pattern.reads_y else None}, values=weights)
    operands = _present((ROW, x), (COLUMN, y), (EDGE, weights))
    fn = message_of(pattern, tuple(side for side, _ in operands))
    own = pattern if values is None else None
    return Job(A, fn, operands, pattern.aop.value, element, pattern=own)


@functools.cache
def _attending(score: Score, names: tuple[str, ...]) -> Callable[..., Any]:
    def attend(q: Any, k: Any, v: Any, constant: Any, *others: Any) -> Any:
        given = dict(zip(names, others, strict=True))
        if score is Score.SCALED_DOT:
            s = constant * _dot(q, k)
        else:
            s = np.where(q + k > 0, q + k, constant * (q + k))
            s = _dot(s, given["att"]) if score is Score.LEAKY_DOT else s
        if "bias" in given:
            s = s + (given["bias"] if s.ndim else given["bias"].reshape(()))
        if "kept" in given:
            v = v * (given["kept"] * given["gain"])[..., None]
        return s, v

    return attend


def attention(
    A: Any, score: Score, Q: Any, K: Any, V: Any, att: Any, bias: Any, constant: float | None,
    kept: Any = None, gain: float = 1.0,
) -> Job:  # fmt: skip
    """For dropout, `kept` has a truth value for each edge and head, and `gain` scales its 1s."""
    call = checked(A, score, Q, K, V, att, bias, constant)
    element = _element({"Q": call.Q, "K": call.K, "V": call.V}, att=call.att, bias=call.bias)
    others = {"att": (SHARED, call.att), "bias": (EDGE, call.bias), "kept": (EDGE, kept)}
    others["gain"] = SHARED, None if kept is None else np.array(gain)
    present = {name: operand for name, operand in others.items() if operand[1] is not None}
    operands = [
        (ROW, call.Q),
        (COLUMN, call.K),
        (COLUMN, call.V),
        (SHARED, np.array(call.constant)),
    ]
    fn = _attending(score, tuple(present))
    return Job(A, fn, [*operands, *present.values()], "softmax", element)


def _itself(s: Any) -> Any:
    return s


def _shifted_power(s: Any, top: Any) -> Any:
    return np.exp(s - np.where(top == -np.inf, 0, top))


def _share(s: Any, top: Any, total: Any) -> Any:
    return _shifted_power(s, top) / np.where(total == 0, 1, total)


def edge_softmax(A: Any, scores: Any, run: Callable[[Job, bool], Any]) -> Job:
    """The last of three passes. `run` does the others, and is told if a gradient must pass."""
    element = _element({"scores": as_scores(scores, A)})
    real = np.dtype(np.float32) if element.itemsize == 2 else element
    top = ROW, run(Job(A, _itself, [(EDGE, scores)], "max", real), False)
    total = ROW, run(Job(A, _shifted_power, [(EDGE, scores), top], "sum", real), True)
    return Job(A, _share, [(EDGE, scores), top, total], "edges", element)
