"""The six layers as classes. They choose who runs a call, and have no formulas of their own."""

import copy
import functools
import importlib.util
import inspect
import sys
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch_geometric import nn
from torch_geometric.nn import MessagePassing

from fusedmm._core.extras import cuda_extra
from fusedmm.torch._arrays import on_gpu

from . import _costs, _prebuilt
from ._fusing import forward_fused, unfused_copy
from ._outcome import NOT_CALLED, OUTCOME, TOO_SMALL
from ._planning import Features, Size, as_pair, for_pyg, planned, size_for_pyg, weights_for_pyg
from ._prebuilt import Steps
from ._stock import STEPS, reduction_of

_source_of = functools.cache(inspect.getsource)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_cupy() -> bool:
    return sys.modules.get("cupy") is not None or importlib.util.find_spec("cupy") is not None


class _Fusable(MessagePassing):  # type: ignore[misc]
    """A layer that is fused from the start, and takes every kind of graph."""

    # Not those that PyG generates for the parent class: inherited, they would ignore `explain`.
    propagate, edge_updater = MessagePassing.propagate, MessagePassing.edge_updater
    _keeps_steps, _fusedmm_outcome = True, NOT_CALLED
    _steps: ClassVar[type[Steps]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # PyG attaches generated steps to each class later, so only now do users' own stand out.
        mixins = [base for base in cls.__mro__ if not issubclass(base, MessagePassing)]
        if any(step in vars(base) for base in (cls, *mixins) for step in STEPS):
            cls._keeps_steps = False
        after = cls.__mro__[cls.__mro__.index(_Fusable) :]
        cls._pygs_forward = next(vars(base)["forward"] for base in after if "forward" in vars(base))
        if hasattr(cls, "_steps") and cls._pygs_forward not in _prebuilt.STEPS_OF:
            cls._keeps_steps = False  # since a user's `forward` lies between ours and PyG's

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        # PyG generates its steps from the source of `forward`, which it finds by the class's name.
        sources = getattr(self.inspector, "_source_dict", {})
        for base in type(self).__mro__:
            if base.__module__.startswith("torch_geometric.") and base is not MessagePassing:
                sources[base.__name__] = _source_of(base)
        super()._set_jittable_templates(raise_on_error)

    def __prepare_scriptable__(self) -> MessagePassing:
        """Give TorchScript PyG's own layer, with the same parameters."""
        if type(self).__module__ != __package__:  # a user's subclass has code of its own
            return self
        original: Any = type(self).__bases__[-1]
        state, twin = dict(vars(unfused_copy(self))), original.__new__(original)
        state["inspector"] = copy.copy(self.inspector)
        state["inspector"]._cls = original
        twin.__setstate__(state)
        return twin

    def _is_small(self, x: Features, graph: Any) -> bool:
        """Return whether PyG's code is the faster."""
        is_list = type(graph) is Tensor and graph.layout == torch.strided and graph.ndim == 2
        if not is_list or graph.dtype is not torch.int64:
            return False
        if torch.compiler.is_compiling() or reduction_of(self) in ("max", "min"):
            return False
        is_small = _costs.is_small(self, graph.shape[1], x, _costs.result_width(self), False)
        return is_small and not on_gpu(as_pair(x)[0])

    def _unfused(self, x: Features, graph: Any, *others: Any) -> Any:
        self.__dict__[OUTCOME] = TOO_SMALL
        try:
            return self._pygs_forward(x, graph, *others)
        except (IndexError, RuntimeError):
            if (steps := self._steps(self, x, graph, *others)).can_run():
                planned(self, x, graph, steps.size)  # names a bad graph as it would a large one
            raise

    def _fused(self, x: Features, graph: Any, *others: Any) -> Any:
        """Run PyG's `forward` on prebuilt kernels if they fit, and otherwise trace it."""
        steps, forward = self._steps(self, x, graph, *others), type(self)._pygs_forward
        if isinstance(first := as_pair(x)[0], Tensor) and on_gpu(first) and not _has_cupy():
            reason = f"kernels on a GPU need CuPy: pip install 'fusedmm[{cuda_extra()}]'"
            self.__dict__[OUTCOME] = False, reason
            return forward(self, x, for_pyg(graph, x), *self._for_pyg(x, graph, *others))
        if self._keeps_steps and steps.can_run():
            return steps.run(forward)
        arguments = x, for_pyg(graph, x), *self._for_pyg(x, graph, *others)
        return forward_fused(self, forward, arguments, {})

    def _for_pyg(self, x: Any, graph: Any, *others: Any) -> tuple[Any, ...]:
        """Return the arguments after the graph, with what only a plan would have told PyG."""
        return others

    def _run(self, x: Features, graph: Any, *others: Any) -> Any:
        return (self._unfused if self._is_small(x, graph) else self._fused)(x, graph, *others)


class GCNConv(_Fusable, nn.GCNConv):  # type: ignore[misc]
    """PyG's `GCNConv`. A plan's values are the edge weights, unless `edge_weight` is given."""

    _steps = _prebuilt.GCN
    _first_nodes: int | None = None  # release 0.1 pickled a cached graph without it

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._first_graph: tuple[Any, Tensor | None] | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        if value is None and name in ("_cached_edge_index", "_cached_adj_t"):  # PyG's way to reset
            super().__setattr__("_first_graph", None)
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> Any:
        twin = super().__prepare_scriptable__()
        if twin is not self and self._first_graph is not None:  # PyG's cache must hold it too
            if self._first_nodes is None:
                raise RuntimeError("the cached graph's size is unknown; call the layer once first")
            graph, weights = self._first_graph
            x = self.lin.weight.new_zeros(self._first_nodes, self.lin.in_channels)
            twin.forward(
                x, for_pyg(graph, x), weights_for_pyg(graph, x) if weights is None else weights
            )
        return twin

    def _for_pyg(self, x: Any, graph: Any, *others: Any) -> tuple[Any, ...]:
        return (weights_for_pyg(graph, x),) if others[0] is None else others

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Any:
        graph, weights = edge_index, edge_weight
        if not (self.cached and self.normalize):
            # PyG takes no other weights than these.
            is_usual = weights is None or (weights.ndim, weights.dtype) == (1, x.dtype)
            return (self._run if is_usual else self._fused)(x, graph, weights)
        if self._first_graph is not None:
            graph, weights = self._first_graph
        if self._keeps_steps and self._steps(self, x, graph).can_run():
            if self._first_graph is None:
                graph = graph.clone() if isinstance(graph, Tensor) else graph
                self._first_graph = graph, None if weights is None else weights.clone()
            if self._first_nodes != x.shape[0]:
                self._first_nodes = x.shape[0]
        return self._fused(x, graph, weights)


class _Aggregating(_Fusable):
    def _for_pyg(self, x: Any, graph: Any, *others: Any) -> tuple[Any, ...]:
        if weights_for_pyg(graph, as_pair(x)[0]) is not None:
            raise ValueError(
                f"this call of {type(self).__name__} runs on PyG's code, which would ignore the "
                "plan's values; expected a plan of ones"
            )
        return (size_for_pyg(graph, *others),)


class SAGEConv(_Aggregating, nn.SAGEConv):  # type: ignore[misc]
    """PyG's `SAGEConv`. The values of an adjacency or a plan multiply the messages."""

    _steps = _prebuilt.SAGE

    def forward(self, x: Features, edge_index: Any, size: Size = None) -> Any:
        return self._run(x, edge_index, size)


class GINConv(_Aggregating, nn.GINConv):  # type: ignore[misc]
    """PyG's `GINConv`. The values of an adjacency or a plan multiply the messages."""

    _steps = _prebuilt.GIN

    def forward(self, x: Features, edge_index: Any, size: Size = None) -> Any:
        return self._run(x, edge_index, size)


class GATConv(_Fusable, nn.GATConv):  # type: ignore[misc]
    """PyG's `GATConv`."""

    _steps = _prebuilt.GAT

    def _for_pyg(self, x: Any, graph: Any, *others: Any) -> tuple[Any, ...]:
        edge_attr, size, return_attention_weights = others
        return edge_attr, size_for_pyg(graph, size), return_attention_weights

    def forward(
        self,
        x: Features,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        return self._run(x, edge_index, edge_attr, size, return_attention_weights)


class GATv2Conv(_Fusable, nn.GATv2Conv):  # type: ignore[misc]
    """PyG's `GATv2Conv`."""

    _steps = _prebuilt.GATv2

    def forward(
        self,
        x: Features,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        return self._run(x, edge_index, edge_attr, return_attention_weights)


class TransformerConv(_Fusable, nn.TransformerConv):  # type: ignore[misc]
    """PyG's `TransformerConv`."""

    _steps = _prebuilt.Transformer

    def forward(
        self,
        x: Features,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        return self._run(x, edge_index, edge_attr, return_attention_weights)
