"""One call of an edge function: checks its operands, traces it, and says what is to be run."""

import functools
from collections.abc import Callable, Sequence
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
from .request import Request
from .tracing import StandIn, Trace

MOST_OPERATIONS = 2000
MARKS = {ROW: "rows", COLUMN: "cols", EDGE: "edges"}
_ONE_FOR_EACH = {ROW: "row", COLUMN: "column", EDGE: "stored entry"}


@functools.lru_cache(maxsize=256)
def _leaves(roots: tuple[Node, ...]) -> list[Node]:
    nodes = ir.in_order(roots)
    operations = sum(bool(node.args) and node.op is not Op.VIEW for node in nodes)
    if operations > MOST_OPERATIONS:
        raise ValueError(
            f"fn has {operations} operations; expected at most {MOST_OPERATIONS}. Work on whole "
            "arrays, not on their elements in a loop"
        )
    return [node for node in nodes if node.op is Op.INPUT]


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


def floating_dtypes(leaves: Sequence[Node]) -> tuple[tuple[DType, ...], tuple[DType, ...]]:
    """Those of the features, and those of the edge values, which are one number for each edge."""
    arrays = [n for n in leaves if n.kind is Kind.REAL and (n.side != SHARED or n.shape)]
    features = tuple(n.detail.dtype for n in arrays if n.side != EDGE or n.shape)
    return features, tuple(n.detail.dtype for n in arrays if n.side == EDGE and not n.shape)


class TracedCall:
    """`operands` are each a side and what the caller gave, which `as_array` can read."""

    def __init__(
        self, A: Sparse, fn: Callable[..., Any], operands: Sequence[tuple[int, object]], how: str,
        as_array: Callable[[Any, str], Array], stand_in: type[StandIn] = StandIn,
    ) -> None:  # fmt: skip
        if not callable(fn):
            raise TypeError(f"fn is of type {type(fn).__name__}; expected a function of one edge")
        read_before: dict[int, tuple[object, Array]] = {}

        def read(given: object, name: str) -> Array:
            if id(given) not in read_before:
                read_before[id(given)] = given, _checked(as_array(given, name), name)
            return read_before[id(given)][1]

        self.A, self.how, self.trace = A, how, Trace(read, stand_in)
        lengths, stand_ins = (None, *A.shape, A.nnz), []
        for number, (side, given) in enumerate(operands):
            array = read(given, f"operand {number}")
            if side != SHARED and array.shape[:1] != (lengths[side],):
                raise ValueError(
                    f"operand {number}, in {MARKS[side]}(), has shape {array.shape}; expected "
                    f"({lengths[side]}, ...), one for each {_ONE_FOR_EACH[side]} of A"
                )
            stand_ins.append(self.trace.wrap(self.trace.operand(given, array, side)))
        self.roots = _roots(self.trace, fn(*stand_ins), how)
        self.arrays = {leaf: self.trace.arrays[leaf] for leaf in _leaves(self.roots)}
        self.shape = (A.nnz if how == "edges" else A.shape[0], *self.roots[-1].shape)

    def dtype(self) -> DType:
        features, values = floating_dtypes(list(self.arrays))
        if not features and not values:  # as when the result is empty, or a constant
            features, values = floating_dtypes(list(self.trace.arrays))
        return result_dtype(features, *values) if features else result_dtype(values or (FLOAT64,))

    def request(self, element: DType, takes_notes: bool = False) -> Request:
        reuse = Reuse.of(self.A.shape, self.A.nnz)
        splits_sums = self._may_split_sums(element, reuse)
        return Request(self.roots, self.how, element, reuse, takes_notes, splits_sums)

    def _may_split_sums(self, element: DType, reuse: Reuse) -> bool:
        splits = save_multiplications(self.roots, reuse, True).splits
        if not splits or is_half(element):  # float32 has digits to spare for 16-bit features
            return True
        arrays = self.arrays
        # Reading a sample from a GPU would stall its stream.
        is_on_host = all(isinstance(array, np.ndarray) for array in arrays.values())
        return is_on_host and not would_cancel(splits, self.A, arrays.__getitem__)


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
