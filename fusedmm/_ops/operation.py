"""Defines what every operation has, and a job: one call of it on checked operands."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

from fusedmm._core.aliases import DType
from fusedmm._core.dtypes import kernel_dtype
from fusedmm._ir.call import Call

from .walk import Walk

Shape = tuple[int, ...]
Gradients = Sequence[Any]  # one for each operand; None where it is not wanted


class Policy(enum.Enum):
    """Says whose rules a call follows."""

    NUMPY = enum.auto()  # operands are constants, and edge values may widen the features
    TORCH = enum.auto()  # operands and results are tensors, and the features' dtype stays


class Reader(Protocol):
    """A back end, which reads operands into its own forms. Those have a shape and a dtype."""

    policy: Policy

    def matrix(self, given: Any, name: str = "A", is_checked: bool = False) -> Any: ...
    def as_stored(self, given: Any) -> Any:
        """Read a matrix that need not become CSR."""

    def dense(self, given: Any, name: str) -> Any: ...


class Differentiated(Protocol):
    """The matrix in a derivative rule. What a rule does with it can be differentiated again."""

    def apply(self, op: "Operation", length: int, *operands: Any) -> Any:
        """Apply an operation on this matrix. `length` is that of the result."""

    def transposed(self) -> "Differentiated": ...
    def over_row_lengths(self, is_weighted: bool, like: Any) -> "Differentiated": ...
    def values(self, count: int, like: Any) -> Any: ...


@dataclasses.dataclass(slots=True)
class Job:
    """An operation on operands that have been checked, as one back end holds them."""

    op: "Operation"
    A: Any
    operands: Sequence[Any]  # None for one that is absent, or that nothing reads
    element: DType  # that features are read in
    shape: Shape  # of the result
    given: Sequence[Any]  # the matrices as the caller gave them, A first
    call: Call | None = None  # of an edge function or an edge program

    def named(self) -> Iterator[tuple[str, Any]]:
        for k, operand in enumerate(self.operands):
            if operand is not None and operand is not self.A.data:
                yield f"operand {k}" if self.call else self.op.names[k], operand


class Operation:
    """A subclass is a dataclass, whose fields are the options that are no arrays."""

    name: ClassVar[str]
    names: ClassVar[tuple[str, ...]] = ()  # of the operands after A
    column_names: ClassVar[tuple[str, ...]] = ()  # those with a row for each column
    features: ClassVar[int] = 1  # so many come first; the others are values, of any real dtype
    is_per_edge: ClassVar[bool] = False  # the result has a row for each edge, not for each row
    is_sparse: ClassVar[bool] = False  # the result is a sparse matrix
    saves_result: ClassVar[bool] = False  # its gradient reads the result
    has_fused_gradient: ClassVar[bool] = True  # a reference definition with inner walks has none

    # Each takes the operands by name, so a subclass's signature is its own.
    checked: Callable[..., Sequence[Any]]  # (A, *operands): as they are to be read, or an error
    row_shape: Callable[..., Shape]  # (*operands): of one row of the result
    definition: Callable[..., Walk]  # (*operands)

    def bind(self, reader: Reader, given: Any, operands: Sequence[Any]) -> Job:
        A = (
            reader.as_stored(given)
            if self.reads_as_stored(given, *operands)
            else reader.matrix(given)
        )
        read = reader.dense
        pairs = zip(operands, self.names, strict=False)
        arrays = self.checked(A, *[None if a is None else read(a, name) for a, name in pairs])
        shape = A.nnz if self.is_per_edge else A.shape[0], *self.row_shape(*arrays)
        return Job(self, A, arrays, self.dtype(A, arrays, reader.policy), shape, (given,))

    def reads_as_stored(self, given: Any, *operands: Any) -> bool:
        """Return whether the call can do without the matrix's rows in order."""
        return False

    def dtype(self, A: Any, arrays: Sequence[Any], policy: Policy) -> DType:
        names = (*self.names[:-1], "A") if arrays[-1] is A.data else self.names
        dtypes = [None if array is None else array.dtype for array in arrays]
        promoted = kernel_dtype(names, self.features, *dtypes)
        if policy is Policy.NUMPY:
            return promoted
        element: DType = next(dtype for dtype in dtypes if dtype is not None)
        return element

    def cache_key(self) -> Hashable:
        """Return what names this operation among prepared executables, or None to have none."""
        return None

    def reads(self, name: str) -> bool:
        return True

    def gradients(
        self, A: Differentiated, G: Any, result: Any, operands: Sequence[Any], wanted: list[bool]
    ) -> Gradients | None:
        """Return the gradients by way of other operations, or None to leave it to the back end."""
        return None

    def saves(self, wanted: list[bool]) -> list[bool]:
        """Return which operands the gradient reads. Of the others it gets only the shapes."""
        return [True] * len(wanted)

    def residual_shape(self, *operands: Any) -> Shape | None:
        """Return the shape of the reals that the forward pass leaves for each row, if any."""
        return None

    def has_residual(self, *operands: Any) -> bool:
        """Return whether the forward pass stores anything for the backward pass."""
        return self.residual_shape(*operands) is not None
