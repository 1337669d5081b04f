"""Norms over the vertices of all ranks. PyTorch's SyncBatchNorm runs only on GPUs."""

import contextlib
import inspect
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

from fusedmm.torch import _compat
from fusedmm.torch._handles import Distributed

from ._counts import is_local

_SIGNATURES = {norm: inspect.signature(norm) for norm in (F.batch_norm, F.instance_norm)}
# Classes of PyG's. Each mean, deviation and sum within the first ones is over the vertices.
_GRAPH_NORMS = {
    "GraphNorm",
    "GraphSizeNorm",
    "InstanceNorm",
    "LayerNorm",
    "MeanSubtractionNorm",
    "PairNorm",
}


class _Outermost(threading.local):
    def __init__(self) -> None:  # torch.compile's guards trip on an attribute that appears later
        self.context: WholeBatches | None = None
        self.graph_norm: torch.nn.Module | None = None  # that is running


_outermost = _Outermost()


def _pyg_classes(module: torch.nn.Module) -> set[str]:
    kinds = type(module).__mro__
    return {kind.__name__ for kind in kinds if kind.__module__.startswith("torch_geometric.")}


def is_whole() -> bool:
    """Return whether norms on this thread take their statistics from all ranks."""
    return _outermost.context is not None


def spans_vertices(module: torch.nn.Module) -> bool:
    """Return whether the module is a norm that would now take its statistics from the vertices."""
    if isinstance(module, _compat.BatchNorm):
        return module.training or module.running_mean is None
    return bool(_pyg_classes(module) & _GRAPH_NORMS) and getattr(module, "mode", "") != "node"


def _trained_norm(
    function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> dict[str, Any] | None:
    """Return a norm's arguments by name, if this call takes its statistics from the vertices."""
    if function is F.batch_norm or (function is F.instance_norm and _outermost.graph_norm):
        bound = _SIGNATURES[function].bind(*arguments, **options)
        bound.apply_defaults()
        flag = "training" if function is F.batch_norm else "use_input_stats"
        return bound.arguments if bound.arguments.pop(flag) else None
    return None


class WholeBatches(TorchFunctionMode):
    """A context in which norms take their statistics over the vertices of all ranks."""

    def __init__(self, graph: Distributed) -> None:
        super().__init__()
        self.graph, self._exits, self._depth = graph, contextlib.ExitStack(), 0

    def __enter__(self) -> "WholeBatches":
        self._depth += 1
        self._is_repeated_too = _compat.is_in_function() or not torch.is_grad_enabled()
        if _outermost.context is None:
            _outermost.context = self
            self._exits.callback(_Outermost.__init__, _outermost)
            self._exits.enter_context(modules.register_module_forward_pre_hook(self._entering))
            self._exits.enter_context(
                modules.register_module_forward_hook(self._leaving, always_call=True)
            )
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *fault: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._exits.close()
        super().__exit__(*fault)  # type: ignore[no-untyped-call]

    def _entering(self, module: Any, arguments: object) -> None:
        if _outermost.context is not self or is_local():  # PyTorch's hooks see every thread
            return
        kinds = _pyg_classes(module)
        is_trained = "HeteroBatchNorm" in kinds and (
            module.training or not module.track_running_stats
        )
        if "GPSConv" in kinds or is_trained:
            raise ValueError(f"{type(module).__name__} cannot be followed across ranks")
        if kinds & _GRAPH_NORMS and spans_vertices(module):
            _outermost.graph_norm = module
        if "BatchNorm" in kinds and module.allow_single_element:  # which is only this rank's count
            module.allow_single_element = False
            self._exits.callback(setattr, module, "allow_single_element", True)

    def _leaving(self, module: torch.nn.Module, arguments: object, result: object) -> None:
        if _outermost.graph_norm is module:
            _outermost.graph_norm = None

    def __torch_function__(
        self, function: Callable[..., Any], types: object, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if is_local():
            return function(*arguments, **options)
        if norm_arguments := _trained_norm(function, arguments, options):
            return self._apart(self._batch_norm, **norm_arguments)
        if _outermost.graph_norm is not None:
            reductions: dict[str, Any] = {
                "mean": self._mean,
                "std": self._deviation,
                "scatter_add_": self._add_by_graph,
                "max": self.maximum,
                "numel": self._most_elements,
            }
            name = getattr(function, "__name__", "")
            if (reduction := reductions.get(name)) and _spans_rows(*arguments, **options):
                return self._apart(reduction, *arguments, **options)
        return function(*arguments, **options)

    def _apart(self, reduction: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Run a reduction over the ranks, hidden from any enclosing context.

        Such a context would take this rank's part of the work for another norm's.
        """
        self.check_norm()
        norm, _outermost.graph_norm = _outermost.graph_norm, None
        try:
            return reduction(*arguments, **options)
        finally:
            _outermost.graph_norm = norm

    def check_norm(self) -> None:
        """Refuse a norm that a checkpoint would repeat outside this context."""
        if _compat.is_in_function() and not self._is_repeated_too:
            raise ValueError(
                "a checkpoint would repeat this norm on one rank alone; expected a fused module or "
                "`with G.whole_batches():` within the checkpointed function"
            )

    def _moment(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean of all ranks' rows, and their count."""
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        sums = self.graph.summed(torch.cat([rows.sum(0), rows.new_tensor([len(rows)])]))
        return sums[:-1] / sums[-1].detach(), sums[-1].detach()

    def _mean(self, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
        rows = x.reshape(-1, 1) if dim is None else x.unsqueeze(-1).flatten(1)
        shape = () if dim is None else (1, *x.shape[1:]) if keepdim else x.shape[1:]
        return self._moment(rows)[0].view(shape).to(x.dtype)

    def _deviation(self, x: Tensor, *, unbiased: bool = True) -> Tensor:
        variance, count = self._moment((x - self._mean(x)).square().reshape(-1, 1))
        return (variance[0] * count / (count - int(unbiased))).sqrt().to(x.dtype)

    def _add_by_graph(self, total: Tensor, *arguments: Any) -> Tensor:
        return total.add_(self.graph.summed(torch.zeros_like(total).scatter_add_(*arguments)))

    def _most_elements(self, batch: Tensor) -> int:
        """Return the most elements that any rank has.

        PyG would otherwise take a rank without vertices for a batch of no graphs.
        """
        return int(self.graph.highest(batch.numel()))

    def maximum(self, values: Tensor) -> Tensor:
        """Return the maximum of constant values over all ranks."""
        if values.requires_grad:
            raise ValueError("an extreme of trained values cannot be followed across ranks")
        return values.new_tensor(
            self.graph.highest(float(values.max()) if len(values) else -math.inf)
        )

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        x = input.movedim(1, -1).to(torch.promote_types(input.dtype, torch.float32))
        mean, count = self._moment(x.flatten(0, -2))
        centred = x - mean
        variance, _ = self._moment(centred.flatten(0, -2).square())
        if running_mean is not None and running_var is not None:
            running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.data.lerp_(
                (variance.detach() * count / (count - 1)).to(running_var.dtype), momentum
            )
        scales = (variance + eps).rsqrt() * (1 if weight is None else weight)
        normal = centred * scales + (0 if bias is None else bias)
        return normal.to(input.dtype).movedim(-1, 1)


def _spans_rows(x: Tensor, dim: object = None, *arguments: object, **options: object) -> bool:
    return dim in (None, 0, -x.ndim)
