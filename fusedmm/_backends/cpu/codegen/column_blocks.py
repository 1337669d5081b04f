"""Runs a compiled pass over a plan's blocks of columns."""

import functools
from collections.abc import Callable

import numpy as np

from fusedmm._backends.cpu.candidates import CPU
from fusedmm._core.aliases import Array, Limit
from fusedmm._core.dtypes import name_of
from fusedmm._core.schedule import Schedule
from fusedmm._core.sparse import Sparse
from fusedmm._ir.expression import COLUMN
from fusedmm._ir.passes import Pass
from fusedmm._kernels import driver, kernels_for
from fusedmm._planning.state import PlanState
from fusedmm._planning.strategies import Work, family_of
from fusedmm._planning.structure import Format

FormatChooser = Callable[[Pass, Limit], Format | None]


def _format(state: PlanState, schedule: Schedule | None, work: Pass, limit: Limit) -> Format | None:
    how = work.results[0].how
    family = {"edges": "dots", "softmax": "attention"}.get(how)
    width = sum(leaf.size for leaf in work.inputs if leaf.side == COLUMN)
    family = family or family_of(False, how in ("max", "min"))
    described = Work(family, width, name_of(work.element), is_function=True)
    return state.format_for(CPU, described, limit, schedule) if width else None


def format_chooser(A: Sparse, schedule: Schedule | None) -> FormatChooser | None:
    """Return a function that gives a pass its blocks of columns, or None if A gets no blocks.

    A matrix that is no plan gets them only on request, as they are built at each call.
    """
    if not isinstance(A, PlanState) and schedule is not None and schedule.column_block:
        A = PlanState.copy_of(A)
    return functools.partial(_format, A, schedule) if isinstance(A, PlanState) else None


def run(
    work: Pass, sparse_format: Format, stages: int, arrays: list[Array], limit: Limit
) -> Array | None:
    """Run a pass over each block. Return empty totals, or None if an index is out of range."""
    kernels, (result,) = kernels_for(work.element), work.results
    statistics = None
    if result.extra is not None:
        statistics = driver.empty((len(arrays[-1]), 2, result.extra.size), work.element)
    gathered = {k for k, leaf in enumerate(work.inputs) if leaf.side == COLUMN}
    for part in sparse_format.parts:
        own = [array[part.columns] if k in gathered else array for k, array in enumerate(arrays)]
        kernel = kernels.PLACED if part.is_placed and result.how != "edges" else kernels.GENERATED
        if (
            driver.run_generated(kernel, part, stages, own, statistics, limit, kernels.GENERATED)
            is None
        ):
            return None
    return np.empty(0)
