"""Runs a traced function, forward or backward. Its programs are made once and kept."""

import functools
import inspect
import os
import warnings
from typing import NamedTuple

import numpy as np

from fusedmm import _kernels
from fusedmm._backends.cpu.arrays import check_ids_fit, plain_rows
from fusedmm._core.aliases import Allocator, Array, DType, Limit
from fusedmm._core.dtypes import real_dtype
from fusedmm._core.schedule import Schedule
from fusedmm._core.sparse import Sparse
from fusedmm._ir.expression import SHARED, Node
from fusedmm._ir.interpreter import evaluate, widened
from fusedmm._ir.program import Program, storage
from fusedmm._ir.request import Arrays, Request
from fusedmm._planning.state import PlanState

from .column_blocks import format_chooser
from .compiler import CompilerError
from .execution import Executable
from .lowering import lower_products
from .target import Target

_has_warned = False


class _Ready(NamedTuple):
    program: Program
    executable: Executable
    gradients: dict[Node, Node]


def _program(request: Request, target: Target | None) -> Program:
    return (
        request.program(functools.partial(lower_products, target)) if target else request.program()
    )


def _feature_tile(A: Sparse, schedule: Schedule | None) -> int:
    chosen = schedule or (A.choices.schedule if isinstance(A, PlanState) else None)
    return (chosen.feature_tile or 0) if chosen else 0


def source_of(request: Request, A: Sparse, schedule: Schedule | None) -> str:
    if request.roots[-1].size == 0:
        return ""
    target = Target(_kernels.instruction_set, request.element)
    return Executable(_program(request, target).steps, target, _feature_tile(A, schedule)).source()


def _callers_level() -> int:
    """Return a warning's ``stacklevel`` for the first frame outside the package."""
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_globals.get("__name__", "").startswith("fusedmm."):
        frame, level = frame.f_back, level + 1
    return level


def _tools() -> tuple[str, str | None]:
    return _kernels.instruction_set, os.environ.get("CC")


@functools.lru_cache(maxsize=256)
def _ready(
    request: Request, wanted: frozenset[Node] | None, feature_tile: int, tools: tuple[str, object]
) -> _Ready:
    """Build and compile the forward steps, or those for the wanted gradients."""
    global _has_warned

    def build(target: Target | None) -> _Ready:
        program = _program(request, target)
        steps, gradients = (program.steps, {}) if wanted is None else program.backward(wanted)
        executable = Executable(steps, target, feature_tile)
        executable.compile()
        return _Ready(program, executable, gradients)

    try:
        return build(Target(tools[0], request.element))
    except CompilerError as error:
        if not _has_warned:
            warnings.warn(
                f"fusedmm runs edge functions with NumPy, many times slower, as it cannot compile "
                f"them: {error}. Install GCC or Clang, or set CC.",
                RuntimeWarning,
                stacklevel=_callers_level(),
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
    request: Request,
    A: Sparse,
    arrays: Arrays,
    out: Array,
    limit: Limit,
    schedule: Schedule | None,
    residual: Array | None,
    empty: Allocator,
) -> Arrays:
    """Fill `out`, and `residual` if given. Return what `backward` needs to be kept."""
    if A.nnz == 0 or out.size == 0:
        A.check()
        out[...] = 0
        return {}
    program, executable, _ = _ready(request, None, _feature_tile(A, schedule), _tools())
    known, kept = _as_read(arrays, request.element), program.stored
    known[program.result] = out
    if program.residual is not None:
        real = real_dtype(request.element)
        if program.score is None:
            check_ids_fit(A, real)
        residual = (
            empty((A.shape[0], *program.residual.shape), real) if residual is None else residual
        )
        known[program.residual] = residual
        kept = {*kept, program.residual, *[program.result] * (program.score is not None)}
    choose_format = format_chooser(A, schedule) if residual is None else None
    executable.run(A, known, limit, empty, residual, None, choose_format)
    return {node: known[node] for node in kept}


def backward(
    request: Request,
    A: Sparse,
    arrays: Arrays,
    kept: Arrays,
    gradient: Array,
    wanted: frozenset[Node],
    limit: Limit,
    empty: Allocator,
) -> Arrays:
    """Return the gradient of each wanted leaf that has one."""
    if A.nnz == 0 or gradient.size == 0:
        return {}
    program, executable, gradients = _ready(request, wanted, 0, _tools())
    known, real = _as_read(arrays, request.element) | kept, real_dtype(request.element)
    known[program.result_gradient] = gradient
    if request.how == "mean":
        known[program.counts] = np.diff(A.indptr).astype(real)
    executable.run(A, known, limit, empty, None, A.transposed)
    found = {leaf: evaluate(node, known, real) for leaf, node in gradients.items()}
    return {leaf: np.array(a[0]) if leaf.side == SHARED else a for leaf, a in found.items()}
