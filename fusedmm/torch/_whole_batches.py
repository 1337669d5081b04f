"""Batch norm over the vertices of all ranks. PyTorch's SyncBatchNorm runs only on GPUs."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._handles import Distributed

_SIGNATURE = inspect.signature(torch.nn.functional.batch_norm)


def trained_batch_norm(function: Any, arguments: Any, options: Any) -> dict[str, Any] | None:
    """Its arguments by name, if the call is one that takes its statistics from the batch."""
    if function is not torch.nn.functional.batch_norm:
        return None
    bound = _SIGNATURE.bind(*arguments, **options)
    bound.apply_defaults()
    return bound.arguments if bound.arguments["training"] else None


class WholeBatches(TorchFunctionMode):
    def __init__(self, graph: Distributed) -> None:
        super().__init__()
        self.graph = graph

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if given := trained_batch_norm(function, arguments, options or {}):
            return self._batch_norm(**given)
        return function(*arguments, **(options or {}))

    def _batch_norm(
        self, input: Tensor, running_mean: Tensor | None, running_var: Tensor | None,
        weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float,
    ) -> Tensor:  # fmt: skip
        x = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
        rows = x.flatten(0, -2)
        sums = self.graph.summed(torch.cat([rows.sum(0), rows.new_tensor([len(rows)])]))
        count = sums[-1].detach()
        mean = sums[:-1] / count
        variance = self.graph.summed((rows - mean).square().sum(0)) / count
        if running_mean is not None and running_var is not None:
            running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.data.lerp_(
                (variance.detach() * count / (count - 1)).to(running_var.dtype), momentum
            )
        scales = (variance + eps).rsqrt() * (1 if weight is None else weight)
        normal = (x - mean) * scales + (0 if bias is None else bias)
        return normal.to(input.dtype).movedim(-1, 1)
