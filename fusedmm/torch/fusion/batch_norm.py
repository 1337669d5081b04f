"""A batch norm over all edges, as two passes: one for the statistics, and one for the messages."""

from typing import Any

import torch
from torch import Tensor

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import ROW
from fusedmm._ir.unsupported import Unsupported

from .deferred import Deferred
from .frame import AllEdges, is_ordinary
from .recording import Recording

_MOST_SQUARED_MEAN = 8  # in variances, beyond which a difference of moments would lose digits


def _moments(recording: Recording, values: Deferred, centre: Tensor) -> tuple[Tensor, Tensor]:
    """Return the edges' mean less the centre, and their variance."""
    offsets = values - centre
    both = AllEdges(recording).node(torch.stack([offsets, offsets * offsets], 1))
    rows = recording.aggregator.length(ROW, both)
    mean, square = (
        recording.fused(ir.scatter(both, "sum"), rows, values.dtype).sum(0) / recording.edges
    )
    return mean, square - mean * mean


def batch_norm(
    recording: Recording,
    function: Any,
    input: Any,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Defer ``F.batch_norm`` in training, and update its running statistics now."""
    if not training or not isinstance(input, Deferred) or input.recorder is not recording:
        raise Unsupported
    term, given = (
        input.term,
        [t for t in (running_mean, running_var, weight, bias) if t is not None],
    )
    if term.node is None or term.value is not None or term.axis or input.ndim != 2 or eps <= 0:
        raise Unsupported
    if input.dtype not in (torch.float32, torch.float64) or torch.is_autocast_enabled("cpu"):
        raise Unsupported("it normalises 16-bit values")
    row = input.shape[1:], input.dtype
    if not all(is_ordinary(each) and (each.shape, each.dtype) == row for each in given):
        raise Unsupported
    if (running_mean is None) != (running_var is None):
        raise Unsupported

    centre = torch.zeros(input.shape[1], dtype=input.dtype, device="cpu")
    offset, variance = _moments(recording, input, centre)
    if (offset * offset > _MOST_SQUARED_MEAN * variance).any():
        centre = offset.detach()
        offset, variance = _moments(recording, input, centre)
    mean, scale = centre + offset, (variance.clamp(min=0) + eps).rsqrt()
    if running_mean is not None and running_var is not None:
        unbiased = variance.detach() * (recording.edges / (recording.edges - 1))
        for running, latest in ((running_mean, mean.detach()), (running_var, unbiased)):
            running.data.mul_(1 - momentum).add_(latest, alpha=momentum)
    scaled: Tensor = (input - mean) * (scale if weight is None else scale * weight)
    return scaled if bias is None else scaled + bias
