"""Where eager PyTorch is faster than a fused stretch.

The unit is the time that eager PyTorch spends on one value of an element-wise step.
"""

import math
from collections.abc import Callable

import torch

from fusedmm._ir.unsupported import Unsupported
from fusedmm.torch._rules import PRODUCTS, RULES

from .calls import Size
from .expressions import Stretch
from .steps import Step, width_of

TOO_SMALL = Unsupported("it has so little work that PyTorch's own code is faster")
FEW_ROWS = Unsupported("it reads so few of its table's rows that PyTorch's own code is faster")

_CALL = 800_000  # of running one stretch
_MATRIX, _MATRIX_FOR_A_WEIGHT = 500_000, 48  # of laying out each of its matrices
_PLAN, _PLAN_FOR_AN_EDGE = 400_000, 40
_SCATTERING, _INDEXING_FOR_AN_EDGE = 3, 24  # a gather's gradient is a scatter too
_MULTIPLICATIONS = 24  # that BLAS does in the unit of time
_JOINS = (torch.cat, torch.concat, torch.concatenate, torch.hstack)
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


def _is_gathered(step: Step) -> bool:
    is_alias = step.is_view or step.function is torch.Tensor.repeat
    return bool(step.gather) or (is_alias and any(map(_is_gathered, step.deferred)))


def _gathered_share(product: Step) -> float:
    """Return the share of a product's input that is gathered rows, alone or joined to others."""
    if RULES.get(product.function) not in PRODUCTS or len(product.deferred) != 1:
        return 0
    (read,) = product.deferred
    while read.is_view and len(read.deferred) == 1:
        (read,) = read.deferred
    parts = read.deferred if read.function in _JOINS else [read]
    gathered = [part for part in parts if _is_gathered(part)]
    return min(1, sum(part.size for part in gathered) / read.size)


def _time_in_a_kernel(step: Step) -> float:
    """Return a step's additions for one edge, once products have moved to the vertices."""
    if step.gather:
        return step.size
    return 0 if step.function in _JOINS else step.cost * (1 - _gathered_share(step))


def is_worth_storing(steps: list[Step], readers: int) -> bool:
    """Return whether storing the last of these steps beats computing it for each reader."""
    last = steps[-1]
    tensors = {call for step in steps for call in step.stored if not step.index}
    tensors |= {read.call for step in steps for read in step.deferred if read not in steps}
    read = sum(width_of(call) for call in tensors if call.shape[:1] == (last.edges,))
    work = sum(map(_time_in_a_kernel, steps)) + _STORING // 2 * max(0, read - last.size)
    return (readers - 1) * work > _STORING * last.size


def _eager_time(step: Step) -> int:
    """Return the time for one edge, apart from the multiplications in products."""
    if step.index is None:
        return 0 if step.is_view else step.size
    scatters = step.gather is None or step.call.has_gradient
    return (_SCATTERING if scatters else 1) * step.size + _INDEXING_FOR_AN_EDGE


def _moved_share(product: Step, last: Step) -> float:
    """Return the share of a product that moves to the vertices, before or after a sum."""
    is_summed = last.scatter is not None and last.scatter.reduce in ("sum", "mean")
    return 1 if is_summed and product in last.deferred else _gathered_share(product)


def gain(stretch: Stretch, estimate: Callable[[Size], int]) -> int:
    """Return the time that fusing a stretch saves, once its graph is planned."""
    last, edges = stretch.last, estimate(stretch.last.edges)
    products = [step for step in stretch.steps if RULES.get(step.function) in PRODUCTS]
    moved = int(sum(step.cost * _moved_share(step, last) for step in products))
    spared = max(0, edges - 2 * max(estimate(index.length) for index in stretch.sides))
    values = sum(map(_eager_time, stretch.steps)) - (0 if last.scatter else 2 * last.size)
    overhead = _CALL + sum(_MATRIX + _MATRIX_FOR_A_WEIGHT * step.cost for step in products)
    return edges * values + spared * moved // _MULTIPLICATIONS - overhead


def planning(stretch: Stretch, estimate: Callable[[Size], int]) -> int:
    """Return the time that planning a stretch's graph takes, as it may be new at each call."""
    lengths = [stretch.last.edges, *(index.length for index in stretch.sides)]
    return _PLAN + _PLAN_FOR_AN_EDGE * max(map(estimate, lengths))
