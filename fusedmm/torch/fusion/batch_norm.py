"""A batch norm over all edges, as two passes: one for the statistics, and one for the messages."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import Node
from fusedmm._ir.operations import Op

_MOST_SQUARED_MEAN = 8  # in variances, beyond which a difference of moments would lose digits


def moments_about(values: Node, centre: Node) -> Node:
    """Return the scatter that sums the values' offsets from a centre, and their squares."""
    offsets = ir.apply(Op.SUBTRACT, values, centre)
    return ir.scatter(ir.concatenate([offsets, ir.apply(Op.MULTIPLY, offsets, offsets)], 0), "sum")


class BatchNorm(NamedTuple):
    """The arguments of ``F.batch_norm``."""

    input: Any
    running_mean: Any
    running_var: Any
    weight: Any = None
    bias: Any = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    @property
    def tensors(self) -> list[Any]:
        return [each for each in self[1:5] if each is not None]

    def is_plain_training(self) -> bool:
        """Return whether it normalises vectors by their own statistics, in full precision."""
        if self.training is not True or type(self.momentum) not in (int, float):
            return False
        if type(self.eps) is not float or self.eps <= 0 or self.input.ndim != 2:
            return False
        row = self.input.shape[1:], self.input.dtype
        return (
            self.input.dtype in (torch.float32, torch.float64)
            and (self.running_mean is None) == (self.running_var is None)
            and all((each.shape, each.dtype) == row for each in self.tensors)
        )

    def fitted(
        self, moments: Callable[[Tensor], Tensor], edges: int, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Update the running statistics, and return the result's mean, scale and bias.

        The result is ``(input - mean) * scale + bias``. `moments` runs `moments_about` a centre.
        """

        def about(centre: Tensor) -> tuple[Tensor, Tensor]:
            offset, square = (moments(centre).sum(0) / edges).chunk(2)
            return offset, square - offset * offset

        centre = zeros = torch.zeros(self.input.shape[1], dtype=self.input.dtype, device=device)
        offset, variance = about(centre)
        if (offset * offset > _MOST_SQUARED_MEAN * variance).any():
            centre = offset.detach()
            offset, variance = about(centre)
        mean, scale = centre + offset, (variance.clamp(min=0) + self.eps).rsqrt()
        if self.running_mean is not None:
            unbiased = variance * (edges / (edges - 1))
            for running, latest in ((self.running_mean, mean), (self.running_var, unbiased)):
                running.data.mul_(1 - self.momentum).add_(latest.detach(), alpha=self.momentum)
        scale = scale if self.weight is None else scale * self.weight
        return mean, scale, zeros if self.bias is None else self.bias.clone()
