"""Runs a traced function, forward or backward. Its programs are made once and kept."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fusedmm._backends.cpu.launch import plain_rows
from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.dtypes import real_dtype
from fusedmm._core.schedule import Schedule
from fusedmm._core.sparse import Sparse
from fusedmm._ir.expression import SHARED, Node
from fusedmm._ir.interpreter import evaluate, widened
from fusedmm._ir.products import Reuse
from fusedmm._ir.program import Program, storage
from fusedmm._kernels import driver

from .column_blocks import layouts_of
from .compiler import CompilerError
from .execution import Executable
from .lowering import lower_products
from .target import Target

Arrays = dict[Node, Array]

_has_warned = False


class Request(NamedTuple):
    """All that a program depends on."""

    roots: tuple[Node, ...]
    how: str  # a row reduction, or "edges"
    element: DType
    reuse: Reuse
    takes_notes: bool  # for the gradients
    feature_tile: int
    instruction_set: str
    compiler: str | None

    def program(self, target: Target | None) -> Program:
        def lower(roots: list[Node], stored: set[Node]) -> dict[Node, Node]:
            return lower_products(target, roots, stored) if target else {n: n for n in roots}

        return Program(self.roots, self.how, self.element, self.reuse, self.takes_notes, lower)

    def shape_on(self, A: Any) -> tuple[int, ...]:
        return A.nnz if self.how == "edges" else A.shape[0], *self.roots[-1].shape

    def source(self) -> str:
        if self.roots[-1].size == 0:
            return ""
        target = Target(self.instruction_set, self.element)
        return Executable(self.program(target).steps, target, self.feature_tile).source()


class _Ready(NamedTuple):
    program: Program
    executable: Executable
    gradients: dict[Node, Node]


@functools.lru_cache(maxsize=256)
def _ready(request: Request, wanted: frozenset[Node] | None) -> _Ready:
    """The forward steps, or those for the wanted gradients."""
    global _has_warned

    def build(target: Target | None) -> _Ready:
        program = request.program(target)
        steps, gradients = (program.steps, {}) if wanted is None else program.backward(wanted)
        executable = Executable(steps, target, request.feature_tile if wanted is None else 0)
        executable.compile()
        return _Ready(program, executable, gradients)

    try:
        return build(Target(request.instruction_set, request.element))
    except CompilerError as error:
        if not _has_warned:
            warnings.warn(
                f"fusedmm runs edge functions with NumPy, many times slower, as it cannot compile "
                f"them: {error}. Install GCC or Clang, or set CC.",
                RuntimeWarning,
                stacklevel=6,
            )
            _has_warned = True
        return build(None)


def _as_read(arrays: Arrays, element: DType) -> Arrays:
    known, converted = {}, {}
    for leaf, array in arrays.items():
        dtype = storage(leaf, element)
        if leaf.side == SHARED:
            known[leaf] = widened(array, leaf.kind, dtype)[None]
            continue
        if id(array) not in converted:  # so that one array on both sides stays one
            is_bits = array.dtype.names and array.dtype != dtype
            converted[id(array)] = plain_rows(
                widened(array, leaf.kind, dtype) if is_bits else array, dtype
            )
        known[leaf] = converted[id(array)]
    return known


def forward(
    request: Request, A: Sparse, arrays: Arrays, out: Array, limit: Limit,
    schedule: Schedule | None = None,
) -> Arrays:  # fmt: skip
    """Fill `out`. Return what `backward` needs of what was computed on the way."""
    if A.nnz == 0 or out.size == 0:
        A.check()
        out[...] = 0
        return {}
    program, executable, _ = _ready(request, None)
    known, kept, notes = _as_read(arrays, request.element), program.stored, None
    known[program.result] = out
    if program.notes is not None:
        real = real_dtype(request.element)
        if program.score is None and A.nnz > 2 ** (8 * real.itemsize):
            raise ValueError(
                f"A has {A.nnz} edges; the gradient of max or min needs float64 for that"
            )
        notes = known[program.notes] = driver.empty((A.shape[0], *program.notes.shape), real)
        kept = {*kept, program.notes, *[program.result] * (program.score is not None)}
    executable.run(A, known, limit, notes, None, layouts_of(A, schedule) if notes is None else None)
    return {node: known[node] for node in kept}


def backward(
    request: Request, A: Sparse, transpose: Callable[[], Sparse], arrays: Arrays,
    kept: Arrays | None, gradient: Array, wanted: frozenset[Node], limit: Limit,
) -> Arrays:  # fmt: skip
    """The gradient of each wanted leaf that has one. Without `kept`, it may run `forward` first."""
    if A.nnz == 0 or gradient.size == 0:
        return {}
    program, executable, gradients = _ready(request, wanted)
    if kept is None and (program.stored or program.notes):
        kept = forward(request, A, arrays, driver.empty(gradient.shape, request.element), limit)
    known, real = _as_read(arrays, request.element) | (kept or {}), real_dtype(request.element)
    known[program.result_gradient] = gradient
    if request.how == "mean":
        known[program.counts] = np.diff(A.indptr).astype(real)
    executable.run(A, known, limit, None, transpose)
    found = {leaf: evaluate(node, known, real) for leaf, node in gradients.items()}
    return {leaf: np.array(a[0]) if leaf.side == SHARED else a for leaf, a in found.items()}
