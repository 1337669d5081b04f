"""Plans: validated snapshots of a sparse matrix."""

import operator
import weakref
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator

from fusedmm._core.aliases import Array, SciPySparse
from fusedmm._core.caching import cached_property
from fusedmm._core.conversion import Snapshot, as_sparse
from fusedmm._core.dense import as_dense
from fusedmm._core.devices import gpu_operands, is_cupy_sparse
from fusedmm._core.dtypes import is_number, is_summable, result_dtype
from fusedmm._core.forks import between_forks
from fusedmm._core.schedule import Schedule, as_schedule
from fusedmm._core.tensors import is_sparse_tensor
from fusedmm._core.threads import default_threads
from fusedmm._dispatch import dense_product, is_row_blocks
from fusedmm._planning import pickling
from fusedmm._planning.choosing import Choices
from fusedmm._planning.state import PlanState

from . import report
from .aggregation import PRODUCT_KEY, spmm
from .spgemm import spgemm


def plan(A: SciPySparse | Snapshot, *, schedule: Schedule | None = None) -> "Plan":
    """Check a matrix once and keep a snapshot that every function takes in its place.

    On first use for an operation, width and dtype, a plan picks a format by a cost model, builds it
    and keeps it. It also saves converting CSC, COO and other formats at each call, and fixes the
    order of the edges: SciPy may sort a matrix in place, but nothing changes a plan.

    Parameters
    ----------
    A : sparse array, sparse matrix, PyTorch CSR or COO tensor, or Plan
        It is copied, so later changes to it do not reach the plan. A Dask array of sparse row
        blocks gives a `LinearOperator` whose blocks :doc:`stay on the workers <distributed>`.
    schedule : Schedule, optional
        Overrides the tiles and blocks that the plan would choose.

    Returns
    -------
    Plan

    See Also
    --------
    tune : Choose by measuring.

    Examples
    --------
    >>> import numpy as np, scipy.sparse as sp, fusedmm as fm
    >>> P = fm.plan(sp.coo_array(([2.0, 3.0], ([1, 0], [0, 1]))))
    >>> P @ np.array([1.0, 10.0])
    array([30.,  2.])
    >>> P.T @ np.array([1.0, 10.0])
    array([20.,  3.])
    >>> (P.T @ P).toarray()
    array([[4., 0.],
           [0., 9.]])
    """
    chosen = as_schedule(schedule)
    if is_row_blocks(A):
        with between_forks():
            from .cluster_plan import ClusterPlan  # here, as it needs Dask

        if schedule is not None:
            raise ValueError("schedule is given, but A is a Dask array; expected no schedule")
        return A if isinstance(A, ClusterPlan) else ClusterPlan(A)  # type: ignore[return-value]
    planned = A if isinstance(A, Plan) else Plan(A)
    if chosen is None:
        return planned
    state = state_of(planned)
    return plan_on(state.with_choices(Choices(chosen, state.choices.records)))


class Plan(Snapshot, LinearOperator):
    """A validated snapshot of a sparse matrix, made by `plan`.

    It is a `scipy.sparse.linalg.LinearOperator`, it pickles, and it may be used from many threads
    at once. ``P @ X`` is `spmm`. If `B` is a sparse matrix or another plan, ``P @ B`` and
    ``B @ P`` are `spgemm`. As for any `LinearOperator`, ``P * B`` and ``P.dot(B)`` mean ``P @ B``.

    Attributes
    ----------
    shape : tuple of int
        Rows and columns.
    dtype : numpy.dtype
        That of the stored values.
    """

    _state: PlanState

    def __init__(self, A: SciPySparse | Snapshot) -> None:
        self._adopt(PlanState.copy_of(as_sparse(A)))

    def _adopt(self, state: PlanState) -> "Plan":
        LinearOperator.__init__(self, state.data.dtype, state.shape)  # type: ignore[call-arg]
        self._state = state
        self._handle = state.new_handle()  # made now, as torch.compile could not make it later
        self._transposed: Plan | None = None
        self._transposed_from: weakref.ref[Plan] | None = None  # weak: a cycle would hold memory
        return self

    @property
    def nnz(self) -> int:
        """The number of edges, explicit zeros and duplicates included."""
        return self._state.nnz

    @property
    def data(self) -> Array:
        """The stored values in edge order, read-only."""
        return self._state.data.view()  # or setting its shape would reach the plan

    @property
    def T(self) -> "Plan":  # type: ignore[override]
        """The plan of the transpose, with the same edge order. It is made once and kept."""
        original = None if self._transposed_from is None else self._transposed_from()
        if original is not None:
            return original
        if self._transposed is None:
            is_wide = self.shape[1] > 2**20 + 8 * (self.shape[0] + self.nnz)
            transposed = (
                TransposedPlan(self._state) if is_wide else plan_on(self._state.transposed())
            )
            transposed._transposed_from = weakref.ref(self)
            self._transposed = transposed
        return self._transposed

    def tocoo(self) -> scipy.sparse.coo_array:
        """A new COO array with the edges in edge order."""
        return scipy.sparse.coo_array((self.data.copy(), self._state.coordinates()), self.shape)

    def tocsr(self) -> scipy.sparse.csr_array:
        """A new CSR array. Duplicates are kept, and each row's edges stay in edge order."""
        sparse = self._state
        arrays = sparse.data_by_row(), sparse.indices, sparse.indptr
        return scipy.sparse.csr_array(arrays, self.shape, copy=True)

    def with_values(self, w: ArrayLike) -> "Plan":
        """A new plan with this structure, which it shares, and other values.

        Parameters
        ----------
        w : array_like, shape (nnz,)
            In edge order. It is copied; float16 and bfloat16 are stored as float32.

        Returns
        -------
        Plan
        """
        values = as_dense(w, "w")
        if values.shape != (self.nnz,):
            raise ValueError(f"w has shape {values.shape}; expected ({self.nnz},), one per edge")
        return plan_on(self._state.with_values(values))

    def explain(self) -> str:
        """Describe the matrix, and each kind of call that the plan has met or was tuned for.

        For each it lists the candidates with their predicted and measured times, the choice, and
        the number of calls after which building its format has paid. After a search by an agent, it
        says how that ended, and shows the winner's source.
        """
        return report.explanation(self._state)

    def __matmul__(self, other: Any) -> Any:
        product = self._state.executables.run(PRODUCT_KEY, self, (other,), default_threads)
        if product is not None:
            return product
        return self.dot(other) if isinstance(other, LinearOperator) else self._matmat(other)

    # LinearOperator would put off a product of two plans, would take a sparse row or column for a
    # vector, and knows no GPU.
    def dot(self, x: Any) -> Any:
        return self._matmat(x) if _is_sparse(x) or gpu_operands([x]) else super().dot(x)

    def matmat(self, X: Any) -> Any:
        return self._matmat(X) if _is_sparse(X) else super().matmat(X)

    def rmatmat(self, X: Any) -> Any:
        return self._adjoint().matmat(X) if _is_sparse(X) else super().rmatmat(X)

    def __rmul__(self, other: Any) -> Any:
        return _sparse_product(other, self) if _is_sparse(other) else super().__rmul__(other)

    def __rmatmul__(self, other: Any) -> Any:
        if _is_sparse(other):
            return _sparse_product(other, self)
        if isinstance(other, np.ndarray) and other.ndim == 2 and is_number(other.dtype):
            dtype = result_dtype((other.dtype,), self.dtype)
            is_fit = other.shape[1] == self.shape[0] and len(other) > 1
            if is_fit and self.nnz and is_summable(dtype):
                X = np.asarray(other).T
                return dense_product(state_of(self.T), X, dtype, default_threads).T
        return super().__rmatmul__(other)

    def _matmat(self, X: Any) -> Any:
        return _sparse_product(self, X) if _is_sparse(X) else spmm(self, X)

    def matvec(self, x: Any) -> Any:
        """``P @ x`` for `x` of shape (n,) or (n, 1). The solvers call this."""
        if type(x) is np.ndarray and x.ndim == 1:
            product = self._state.executables.run(PRODUCT_KEY, self, (x,), default_threads)
            if product is not None:
                return product
        return super().matvec(x)

    def rmatvec(self, x: Any) -> Any:
        """``P.H @ x`` for a vector `x`. The solvers call this."""
        is_vector = type(x) is np.ndarray and x.shape == self.shape[:1]
        return self._adjoint() @ x if is_vector else super().rmatvec(x)

    def _matvec(self, x: Array) -> Array:
        return spmm(self, x)

    def _transpose(self) -> "Plan":
        return self.T

    def _adjoint(self) -> "Plan":
        return self._conjugate_transpose if self.dtype.kind == "c" else self.T

    @cached_property
    def _conjugate_transpose(self) -> "Plan":
        return self.T.with_values(self.data.conj())

    def __getstate__(self) -> dict[str, Any]:
        return pickling.as_plain(self._state)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self._adopt(pickling.from_plain(stored))


class TransposedPlan(Plan):
    """This transposes a plan with far more columns than edges, and builds its rows when used."""

    def __init__(self, original: PlanState) -> None:
        LinearOperator.__init__(self, original.data.dtype, original.shape[::-1])  # type: ignore[call-arg]
        self._original, self._transposed, self._transposed_from = original, None, None

    @cached_property
    def _state(self) -> PlanState:  # type: ignore[override]
        return self._original.transposed()

    @cached_property
    def _handle(self) -> Array:
        return self._state.new_handle()

    @property
    def nnz(self) -> int:
        return self._original.nnz

    @property
    def data(self) -> Array:
        return self._original.data.view()

    @property
    def T(self) -> Plan:  # type: ignore[override]
        return (self._transposed_from and self._transposed_from()) or plan_on(self._original)

    def tocoo(self) -> scipy.sparse.coo_array:
        return self.T.tocoo().T

    def with_values(self, w: ArrayLike) -> Plan:
        return self.T.with_values(w).T

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.attrgetter("T"), (self.T,)


def plan_on(state: PlanState) -> Plan:
    return object.__new__(Plan)._adopt(state)


def state_of(plan: Plan) -> PlanState:
    return plan._state


def handle_of(plan: Plan) -> Array:
    return plan._handle


def _sparse_product(A: Any, B: Any) -> Any:
    """Return ``A @ B``. A large CSC matrix is read as its transpose's CSR, and not converted."""
    small, other = (A, B) if isinstance(A, Plan) else (B, A)
    if (
        getattr(other, "format", None) == "csc"
        and not is_cupy_sparse(other)
        and small.nnz < A.shape[1] == B.shape[0]
        and other.nnz > 2**16 + sum(A.shape) + B.shape[1]
    ):
        return spgemm(B.T, A.T).T.tocsr()
    return spgemm(A, B)


def _is_sparse(operand: object) -> bool:
    return (
        isinstance(operand, Plan)
        or scipy.sparse.issparse(operand)
        or is_cupy_sparse(operand)
        or is_sparse_tensor(operand)
    )
