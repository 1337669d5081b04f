"""Where eager PyTorch is faster than a fused stretch.

The unit is the time that eager PyTorch spends on one value of an element-wise step.
"""

import math
from collections.abc import Callable

from fusedmm._ir.unsupported import Unsupported

from .calls import Size
from .expressions import Stretch
from .steps import Step, width_of

TOO_SMALL = Unsupported("it has so little work that PyTorch's own code is faster")
FEW_ROWS = Unsupported("it reads so few of its table's rows that PyTorch's own code is faster")

_CALL = 600_000  # of running one stretch
_PLAN, _PLAN_FOR_AN_EDGE = 400_000, 40
_INDEXING, _INDEXING_FOR_AN_EDGE = 3, 16  # of a gather or a scatter
_STORING = 24  # a value, with its gradient, in a kernel's additions
_MOST_TABLE_VALUES, _MOST_VALUES_OF_MATRICES = 2**20, 2**24


def is_small_table(gather: Step) -> bool:
    """Return whether all edges can share a gather's table. Each thread sums a gradient for it."""
    assert gather.gather is not None
    shape = gather.gather.table.shape
    most = _MOST_TABLE_VALUES if len(shape) < 3 else _MOST_VALUES_OF_MATRICES
    return all(type(n) is int for n in shape) and math.prod(shape) <= most


def reads_few_rows(edges: int, rows: int) -> bool:
    """Return whether a pass over a whole table would cost more than gathering from it."""
    return rows > 2 * edges


def is_worth_storing(steps: list[Step], readers: int) -> bool:
    """Return whether storing the last of these steps beats computing it for each reader."""
    last = steps[-1]
    tensors = {call for step in steps for call in step.stored if not step.index}
    tensors |= {read.call for step in steps for read in step.deferred if read not in steps}
    read = sum(width_of(call) for call in tensors if call.shape[:1] == (last.edges,))
    work = sum(step.cost + (step.size if step.gather else 0) for step in steps)
    work += _STORING // 2 * max(0, read - last.size)
    return (readers - 1) * work > _STORING * last.size


def gain(stretch: Stretch, estimate: Callable[[Size], int]) -> int:
    """Return the time that fusing a stretch saves, once its graph is planned."""
    values = sum(
        _INDEXING * step.size + _INDEXING_FOR_AN_EDGE if step.index else step.size
        for step in stretch.steps
        if not step.is_view
    )
    kept = 0 if stretch.last.scatter else stretch.last.size
    return estimate(stretch.last.edges) * (values - kept) - _CALL


def planning(stretch: Stretch, estimate: Callable[[Size], int]) -> int:
    """Return the time that planning a stretch's graph takes, as it may be new at each call."""
    lengths = [stretch.last.edges, *(index.length for index in stretch.sides)]
    return _PLAN + _PLAN_FOR_AN_EDGE * max(map(estimate, lengths))
