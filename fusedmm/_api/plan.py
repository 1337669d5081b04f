"""Plans: validated snapshots of a sparse matrix."""

import dataclasses
import weakref
from typing import Any, cast

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from scipy.sparse.linalg import LinearOperator

from fusedmm._backends.cpu.written import Outcomes, Written
from fusedmm._core.aliases import Array, SciPySparse
from fusedmm._core.conversion import Snapshot, as_indices, as_sparse, compressed
from fusedmm._core.dense import as_dense
from fusedmm._core.devices import gpu_operands, is_cupy_sparse
from fusedmm._core.schedule import Schedule, as_schedule
from fusedmm._core.sparse import Sparse
from fusedmm._core.threads import default_threads
from fusedmm._planning import records
from fusedmm._planning.planner import Planner, Structure
from fusedmm._planning.state import Graph
from fusedmm._planning.strategies import Choice

from . import report
from .aggregation import spmm
from .spgemm import spgemm

_PICKLE_VERSION = 2  # 1 had no schedule and no tuning


def plan(A: SciPySparse | Snapshot, *, schedule: Schedule | None = None) -> "Plan":
    """Check a matrix once and keep a snapshot that every function takes in its place.

    On first use for an operation, width and dtype, a plan picks a layout by a cost model, builds it
    and keeps it. It also saves converting CSC, COO and other formats at each call, and fixes the
    order of the edges: SciPy may sort a matrix in place, but nothing changes a plan.

    Parameters
    ----------
    A : sparse array, sparse matrix, PyTorch CSR or COO tensor, or Plan
        It is copied, so later changes to it do not reach the plan.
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
    """
    chosen = as_schedule(schedule)
    given = A if isinstance(A, Plan) else Plan(A)
    if chosen is None:
        return given
    return given._with(Planner(given._planner.structure, chosen, given._planner.records))


class Plan(Snapshot, LinearOperator):
    """A validated snapshot of a sparse matrix, made by `plan`.

    It is a `scipy.sparse.linalg.LinearOperator`, it pickles, and it may be used from many threads
    at once. ``P @ X`` is `spmm`. With a sparse `B`, ``P @ B`` is `spgemm`.

    Attributes
    ----------
    shape : tuple of int
        Rows and columns.
    dtype : numpy.dtype
        That of the stored values.
    """

    def __init__(self, A: SciPySparse | Snapshot) -> None:
        self._adopt(Graph.copy_of(as_sparse(A)))

    @staticmethod
    def _of(graph: Graph) -> "Plan":
        return object.__new__(Plan)._adopt(graph)

    def _with(self, planner: Planner) -> "Plan":
        return Plan._of(self._graph.with_planner(planner))

    def _with_written(self, outcomes: Outcomes) -> "Plan":
        planner = self._planner.for_other_values()
        planner.written = Written(outcomes)
        return self._with(planner)

    def _forced(self, strategy: Choice) -> "Plan":
        """A plan that uses this strategy wherever it applies, with layouts of its own."""
        return self._with(Planner(self._planner.structure.apart(), forced=strategy))

    def _adopt(self, graph: Graph) -> "Plan":
        sparse = graph.sparse
        sparse.planner = self._planner = sparse.planner or Planner(Structure.of(sparse))
        LinearOperator.__init__(self, sparse.data.dtype, sparse.shape)  # type: ignore[call-arg]
        self._graph, self._sparse, self._schedule = graph, sparse, self._planner.schedule
        self._handle = graph.new_handle()  # made now, as torch.compile could not make it later
        self._transposed: Plan | None = None
        self._transposed_from: weakref.ref[Plan] | None = None  # weak: a cycle would hold memory
        return self

    @property
    def nnz(self) -> int:
        """The number of edges, explicit zeros and duplicates included."""
        return self._sparse.nnz

    @property
    def data(self) -> Array:
        """The stored values in edge order, read-only."""
        return self._sparse.data.view()  # or setting its shape would reach the plan

    @property
    def T(self) -> "Plan":  # type: ignore[override]
        """The plan of the transpose, with the same edge order. It is made once and kept."""
        original = None if self._transposed_from is None else self._transposed_from()
        if original is not None:
            return original
        if self._transposed is None:
            transposed = Plan._of(self._graph.transposed())
            transposed._transposed_from = weakref.ref(self)
            self._transposed = transposed
        return self._transposed

    def tocoo(self) -> scipy.sparse.coo_array:
        """A new COO array with the edges in edge order."""
        return scipy.sparse.coo_array((self.data.copy(), self._sparse.coordinates()), self.shape)

    def tocsr(self) -> scipy.sparse.csr_array:
        """A new CSR array. Duplicates are kept, and each row's edges stay in edge order."""
        sparse = self._sparse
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
        return Plan._of(self._graph.with_values(values))

    def explain(self) -> str:
        """Describe the matrix, and each kind of call that the plan has met or was tuned for.

        For each it lists the candidates with their predicted and measured times, the choice, and
        the number of calls after which building its layout has paid. After a search by an agent, it
        says how that ended, and shows the winner's source.
        """
        return report.explanation(self._sparse, self._planner)

    def __matmul__(self, other: Any) -> Any:
        if (product := self._planner.repeats(other, default_threads)) is not None:
            return product
        return self.dot(other) if isinstance(other, LinearOperator) else self._matmat(other)

    # LinearOperator would take a sparse row or column for a vector, and knows no GPU.
    def dot(self, x: Any) -> Any:
        return self._matmat(x) if _is_sparse(x) or gpu_operands([x]) else super().dot(x)

    def __rmatmul__(self, other: Any) -> Any:
        if _is_sparse(other):
            return spgemm(cast(SciPySparse, other), self)
        return super().__rmatmul__(other)

    def _matmat(self, X: Any) -> Any:
        return spgemm(self, cast(SciPySparse, X)) if _is_sparse(X) else spmm(self, X)

    def matvec(self, x: Any) -> Any:
        """``P @ x`` for `x` of shape (n,) or (n, 1). The solvers call this."""
        is_vector = type(x) is np.ndarray and x.ndim == 1
        product = self._planner.repeats(x, default_threads) if is_vector else None
        return super().matvec(x) if product is None else product

    def _matvec(self, x: Array) -> Array:
        return spmm(self, x)

    def _transpose(self) -> "Plan":
        return self.T

    def _adjoint(self) -> "Plan":
        return self.T.with_values(self.data.conj()) if self.dtype.kind == "c" else self.T

    def __getstate__(self) -> dict[str, Any]:
        sparse = self._sparse
        return {
            "version": _PICKLE_VERSION,
            "shape": (int(sparse.shape[0]), int(sparse.shape[1])),
            "indptr": sparse.indptr,
            "indices": sparse.indices,
            "edge_ids": sparse.edge_ids,
            "data": sparse.data,
            "schedule": self._schedule and dataclasses.asdict(self._schedule),
            "tuned": records.as_plain(self._planner.records),
            "written": records.outcomes_as_plain(self._planner.written.outcomes),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") not in range(1, _PICKLE_VERSION + 1):
            raise ValueError(
                f"the pickled plan has format version {state.get('version')!r}; this release reads "
                f"up to version {_PICKLE_VERSION}, so upgrade fusedmm"
            )
        shape, edge_ids = state["shape"], state["edge_ids"]
        indptr, indices, data = compressed(
            state["indptr"], state["indices"], state["data"], shape[0]
        )
        if edge_ids is not None:
            edge_ids = as_indices(edge_ids, "the edge order")
            _check_permutation(edge_ids, len(data))
        graph = Graph.copy_of(Sparse(shape, len(data), indptr, indices, data, edge_ids))
        schedule = Schedule(**state["schedule"]) if state.get("schedule") else None
        tuned = records.from_plain(state.get("tuned", []))
        planner = Planner(Structure.of(graph.sparse), schedule, tuned)
        planner.written = Written(records.outcomes_from_plain(state.get("written", [])))
        self._adopt(graph.with_planner(planner))


def _is_sparse(given: object) -> bool:
    return scipy.sparse.issparse(given) or is_cupy_sparse(given)


def _check_permutation(edge_ids: Array, nnz: int) -> None:
    seen = np.zeros(nnz, bool)
    seen[edge_ids[(edge_ids >= 0) & (edge_ids < nnz)]] = True
    if len(edge_ids) != nnz or not seen.all():
        raise ValueError("the pickled plan is damaged: its edge order is not a permutation")
