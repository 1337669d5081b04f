"""One call of an edge function: checks its operands, traces it, and says what is to be run."""

import functools
from collections.abc import Callable, KeysView, Sequence
from typing import Any

import numpy as np

from fusedmm._core.aliases import Array, DType
from fusedmm._core.dtypes import FLOAT64, has_kernel, is_half, native, result_dtype
from fusedmm._core.sparse import Sparse

from . import expression as ir
from .arithmetic import as_real
from .cancellation import would_cancel
from .expression import COLUMN, EDGE, ROW, SHARED, Kind, Node
from .operations import Op
from .products import Reuse, save_multiplications
from .request import Arrays, Request
from .tracing import Trace, Tracer

MOST_OPERATIONS = 2000
MARKS = {ROW: "rows", COLUMN: "cols", EDGE: "edges"}
_ONE_FOR_EACH = {ROW: "row", COLUMN: "column", EDGE: "stored entry"}


@functools.lru_cache(maxsize=256)
def read_leaves(roots: tuple[Node, ...]) -> KeysView[Node]:
    """Return the inputs that the roots read, in order."""
    return dict.fromkeys(node for node in ir.in_order(roots) if node.op is Op.INPUT).keys()


@functools.lru_cache(maxsize=256)
def _check_size(roots: tuple[Node, ...]) -> None:
    operations = sum(bool(node.args) and node.op is not Op.VIEW for node in ir.in_order(roots))
    if operations > MOST_OPERATIONS:
        raise ValueError(
            f"fn has {operations} operations; expected at most {MOST_OPERATIONS}. Work on whole "
            "arrays, not on their elements in a loop"
        )


def check_length(A: Sparse, number: int, side: int, shape: Sequence[int]) -> None:
    """Raise unless a marked operand has a row for each of the matrix's rows, columns or edges."""
    if side == SHARED:
        return
    length = A.nnz if side == EDGE else A.shape[side == COLUMN]
    if not shape or shape[0] != length:
        raise ValueError(
            f"operand {number}, in {MARKS[side]}(), has shape {tuple(shape)}; expected "
            f"({length}, ...), one for each {_ONE_FOR_EACH[side]} of A"
        )


def _roots(trace: Trace, returned: Any, how: str) -> tuple[Node, ...]:
    if how != "softmax":
        if isinstance(returned, tuple) or returned is None:
            what = "None" if returned is None else "a tuple"
            raise TypeError(
                f"fn returns {what}; expected one array or number. Only reduce='softmax' takes "
                "(score, value); join other results with np.concatenate"
            )
        return (as_real(trace.node(returned)),)
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError("fn returns no pair; expected (score, value) for reduce='softmax'")
    score, value = (as_real(trace.node(part)) for part in returned)
    if score.shape != value.shape[: len(score.shape)]:
        raise ValueError(
            f"fn returns a score of shape {score.shape} and a value of shape {value.shape}; "
            "expected the score's shape to be the leading part of the value's"
        )
    return score, value


def _floating_dtypes(leaves: Sequence[Node]) -> tuple[tuple[DType, ...], tuple[DType, ...]]:
    """Return the dtypes of the features, and of the edge values, which are one number each."""
    arrays = [n for n in leaves if n.kind is Kind.REAL and (n.side != SHARED or n.shape)]
    features = tuple(n.detail.dtype for n in arrays if n.side != EDGE or n.shape)
    return features, tuple(n.detail.dtype for n in arrays if n.side == EDGE and not n.shape)


@functools.lru_cache(maxsize=256)
def element_dtype(
    roots: tuple[Node, ...], leaves: tuple[Node, ...], tensors: tuple[Node, ...] = ()
) -> DType:
    """Return the result's dtype. Where some of the leaves are `tensors`, those alone decide it."""
    read = read_leaves(roots)
    features, values = _floating_dtypes([leaf for leaf in tensors if leaf in read])
    if features or values:
        return result_dtype(features or values)
    features, values = _floating_dtypes(list(read))
    if not features and not values:  # as when the result is empty, or a constant
        features, values = _floating_dtypes(leaves)
    return result_dtype(features, *values) if features else result_dtype(values or (FLOAT64,))


class Call:
    """An expression on a matrix, with the array of each leaf that it reads."""

    def __init__(
        self, A: Sparse, roots: tuple[Node, ...], how: str, arrays: Arrays, reuse: Reuse
    ) -> None:
        self.A, self.roots, self.how, self.arrays, self._reuse = A, roots, how, arrays, reuse
        self.shape = (A.nnz if how == "edges" else A.shape[0], *roots[-1].shape)

    def request(self, element: DType, keeps_residual: bool = False) -> Request:
        """Return what a back end is to run. That depends on the values: see cancellation.py."""
        splits_sums = self._may_split_sums(element)
        return Request(self.roots, self.how, element, self._reuse, keeps_residual, splits_sums)

    def _may_split_sums(self, element: DType) -> bool:
        splits = save_multiplications(self.roots, self._reuse, True).splits
        if not splits or is_half(element):  # float32 has digits to spare for 16-bit features
            return True
        arrays = self.arrays
        # Reading a sample from a GPU would stall its stream.
        is_on_host = all(isinstance(array, np.ndarray) for array in arrays.values())
        return is_on_host and not would_cancel(splits, self.A, arrays.__getitem__)


def traced(
    A: Sparse | None,
    fn: Callable[..., Any],
    operands: Sequence[tuple[int, object]],
    how: str,
    as_array: Callable[[Any, str], Array],
    tracer: type[Tracer] = Tracer,
) -> tuple[Trace, tuple[Node, ...]]:
    """Call `fn` on tracers, and return the trace and the roots of what it returned.

    Each operand is a side and what the caller gave, which `as_array` can read. Their lengths are
    checked if there is a matrix.
    """
    if not callable(fn):
        raise TypeError(f"fn is of type {type(fn).__name__}; expected a function of one edge")
    read_before: dict[int, tuple[object, Array]] = {}

    def read(given: object, name: str) -> Array:
        if id(given) not in read_before:
            read_before[id(given)] = given, _checked(as_array(given, name), name)
        return read_before[id(given)][1]

    trace, tracers = Trace(read, tracer), []
    for number, (side, given) in enumerate(operands):
        array = read(given, f"operand {number}")
        if A is not None:
            check_length(A, number, side, array.shape)
        tracers.append(trace.wrap(trace.operand(given, array, side)))
    roots = _roots(trace, fn(*tracers), how)
    _check_size(roots)
    return trace, roots


class TracedCall(Call):
    """The call of a function on operands, which are given as for `traced`."""

    def __init__(
        self,
        A: Sparse,
        fn: Callable[..., Any],
        operands: Sequence[tuple[int, object]],
        how: str,
        as_array: Callable[[Any, str], Array],
    ) -> None:
        self.trace, roots = traced(A, fn, operands, how, as_array)
        arrays = {leaf: self.trace.arrays[leaf] for leaf in read_leaves(roots)}
        super().__init__(A, roots, how, arrays, Reuse.of(A.shape, A.nnz))


def _checked(array: Array, name: str) -> Array:
    dtype = array.dtype
    if dtype.kind not in "biu" and not has_kernel(native(dtype)):
        raise TypeError(
            f"{name} has dtype {dtype}; expected float16, bfloat16, float32, float64, an integer "
            "or bool"
        )
    if dtype.kind == "u" and dtype.itemsize == 8 and array.max(initial=0) >= 2**63:
        raise ValueError(f"{name} holds {array.max()}; expected integers under 2**63")
    return array
