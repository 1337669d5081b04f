"""The inside of a plan: a shared structure, and the plan's own values and choices."""

import collections
import dataclasses
import secrets
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Final, TypeVar

import numpy as np

from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.conversion import Snapshot, as_sparse
from fusedmm._core.dtypes import FLOAT32, FLOAT64, is_half, native
from fusedmm._core.schedule import Schedule
from fusedmm._core.sparse import Sparse
from fusedmm._core.threads import default_threads
from fusedmm._kernels import copied, driver

from .choosing import Choices, Device, choose
from .features import structure_digest
from .formats import Part
from .outcomes import Problem
from .strategies import PLAIN, Choice, Strategy, Work
from .structure import Format, Structure, frozen

USUAL = Choices()
_Kept = TypeVar("_Kept")
_by_number: "weakref.WeakValueDictionary[int, PlanState]" = weakref.WeakValueDictionary()


def _stored_values(data: Array) -> Array:
    """Return a copy in a dtype that SciPy's matrices can hold."""
    dtype = FLOAT32 if is_half(data.dtype) else native(data.dtype)
    return frozen(copied(data, dtype, default_threads))


def _kept_in(table: dict[Any, Any], key: Hashable, build: Callable[[], _Kept]) -> _Kept:
    if key not in table:
        table.setdefault(key, build())  # the first of several threads counts
    built: _Kept = table[key]
    return built


class _Owner(bytearray):
    state: "PlanState"


class PlanState(Sparse):
    """This is a checked matrix that never changes. All else follows from its three arguments.

    Nothing that it holds refers back to it, so it is freed as soon as it is dropped.
    """

    is_on_device = False

    def __init__(
        self,
        structure: Structure,
        data: Array,
        choices: Choices = USUAL,
        copies: dict[Hashable, Any] | None = None,
    ) -> None:
        """Make a state, which may share `copies` with another that has the same values."""
        places = structure.indptr, structure.indices
        super().__init__(structure.shape, len(data), *places, data, structure.edge_ids)
        self.structure: Final = structure
        self._start(choices, copies)

    def _start(self, choices: Choices, copies: dict[Hashable, Any] | None) -> None:
        self.choices = choices
        self.may_be_written = choices.is_dry_run or any(
            outcome.source for outcome in choices.outcomes.values()
        )
        self.chosen: dict[tuple[int | None, Work, Schedule | None], Choice] = {}
        self.refused: set[Choice] = set()  # by a library, so that another kernel ran instead
        self.problems: dict[Problem, Sparse | None] = {}  # of a dry run, each with its B
        self.seconds = collections.defaultdict[Work, float](float)  # to choose and to build
        self.executables = driver.Executables(None)  # which `_dispatch` looks up and fills
        self._copies = {} if copies is None else copies
        self._kept: dict[Hashable, Any] = {}
        self._number = secrets.randbits(63)  # so that one from another process finds nothing
        _by_number[self._number] = self

    @classmethod
    def copy_of(cls, A: Sparse, choices: Choices = USUAL) -> "PlanState":
        A.check(default_threads)
        return cls(Structure(A), _stored_values(A.data), choices)

    def with_values(self, values: Array) -> "PlanState":
        return PlanState(self.structure, _stored_values(values), self.choices.inherited())

    def with_choices(self, choices: Choices, is_trial: bool = False) -> "PlanState":
        """Return this matrix with other choices. A trial's formats go when the trial does."""
        structure = self.structure.apart() if is_trial else self.structure
        return PlanState(structure, self.data, choices, self._copies)

    def kept(self, key: Hashable, build: Callable[[], _Kept]) -> _Kept:
        """Build something that follows from this state on first use, and return it from then on."""
        return _kept_in(self._kept, key, build)

    def copy_for(self, key: Hashable, build: Callable[[], _Kept]) -> _Kept:
        """Return a cached copy in another order or on another device, which no choice affects."""
        return _kept_in(self._copies, key, build)

    def transposed(self, limit: Limit = default_threads) -> "PlanState":
        def build() -> PlanState:
            flipped, (m, n) = self.structure.transposed(), self.shape
            is_alike = m == n and np.array_equal(flipped.indptr, self.indptr)
            return PlanState(flipped, self.data, self.choices.inherited(is_alike))

        return self.kept("transposed", build)

    def data_by_row(self, limit: Limit = default_threads) -> Array:
        return self.by_row(limit).data

    def shared_coordinates(self) -> tuple[Array, Array]:
        return _kept_in(self.structure.coordinates, None, self.coordinates)

    def by_row(self, limit: Limit) -> Sparse:
        """Return the matrix with its values in CSR's order, so that they are read in runs."""

        def build() -> Sparse:
            data = Sparse.data_by_row(self, limit)
            return Sparse(self.shape, self.nnz, self.indptr, self.indices, data)

        return self if self.edge_ids is None else self.copy_for("by row", build)

    def choice_for(self, device: Device, work: Work, schedule: Schedule | None = None) -> Choice:
        key = device.gpu, work, schedule
        if (choice := self.chosen.get(key)) is None:
            start = time.perf_counter()
            choice = choose(self.choices, device, work, self.structure.features, schedule)
            self.seconds[work] += time.perf_counter() - start
            self.chosen[key] = choice
        return choice

    def format_for(
        self, cpu: Device, work: Work, limit: Limit, schedule: Schedule | None = None
    ) -> Format | None:
        """Return the format that is chosen for this work, or None for the plain kernel."""
        strategy = self.choice_for(cpu, work, schedule)
        if strategy == PLAIN or not isinstance(strategy, Strategy):
            return None
        return self._timed(
            work, strategy, lambda: self.structure.sparse_format(strategy, work, limit)
        )

    def values_for(self, part: Part, work: Work, limit: Limit) -> tuple[Part, Array]:
        """Return the part without its edge ids, and the stored values in that part's order."""

        def build() -> tuple[Part, Array]:
            values = part.values_from(self, FLOAT64 if work.itemsize == 8 else FLOAT32, limit)
            return dataclasses.replace(part, edge_ids=None), values

        return self._timed(work, part, build)

    def _timed(self, work: Work, key: Hashable, build: Callable[[], _Kept]) -> _Kept:
        if (key, work.dtype) not in self._kept:
            start = time.perf_counter()
            self._kept.setdefault((key, work.dtype), build())
            self.seconds[work] += time.perf_counter() - start
        built: _Kept = self._kept[key, work.dtype]
        return built

    def written_for(self, device: Device, problem: Problem, B: Sparse | None = None) -> Any:
        """Return the kernel that won a search for this problem, or None. It overrides choices."""
        if (device.gpu, problem) in self._kept:
            return self._kept[device.gpu, problem]
        if self.choices.is_dry_run:
            self.problems[problem] = B
        outcome = self.choices.outcomes.get((device.hardware, problem))
        if outcome is None or not outcome.source:
            return None
        source = outcome.source
        return self.kept((device.gpu, problem), lambda: device.written(source, problem, self, B))

    def new_handle(self) -> Array:
        """Return an array that names this state and keeps it alive, for PyTorch's operators."""
        owner = _Owner(np.int64(self._number).tobytes())
        owner.state = self
        return np.frombuffer(owner, np.int64)


def state_named(number: int) -> PlanState:
    state = _by_number.get(number)
    if state is None:
        raise ValueError(
            "the plan that this operation was recorded with no longer exists in this process"
        )
    return state


def product_problem(B: Sparse, dtype: DType) -> Problem:
    if isinstance(B, PlanState):
        return Problem(None, 0, dtype.name, other=B.structure.features.digest)
    return Problem(None, 0, dtype.name, other=structure_digest(B.shape, B.indptr, B.indices))


def state_in(A: object) -> PlanState | None:
    """Return the state of a plan, and None for any other matrix."""
    state = as_sparse(A) if isinstance(A, Snapshot) else A
    return state if isinstance(state, PlanState) else None
