"""Decides whether a layer's call can be fused, and plans its graph."""

import copy
import functools
import inspect
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from fusedmm._api.plan import Plan, state_of
from fusedmm.torch import _compat, _plain
from fusedmm.torch._arrays import FEATURE_DTYPES, on_gpu
from fusedmm.torch._handles import Distributed, Matrix, derived
from fusedmm.torch._matrices import as_matrix, graph_of, plan_edges
from fusedmm.torch._plain import is_eager
from fusedmm.torch.fusion.tally import PREBUILT

from . import _costs
from ._adjacency import Graph, edge_index_of
from ._fusing import forward_fused, unfused_copy
from ._outcome import NOT_CALLED, OUTCOME, TOO_SMALL
from ._stock import HOOKED_STEPS, has_step_hooks, reduction_of

Features: TypeAlias = Tensor | tuple[Tensor, Tensor | None]
Size: TypeAlias = tuple[int | None, int | None] | None

_DEVICES = ("cpu", "cuda")
_STEPS = (*HOOKED_STEPS, "update", "edge_updater")
_source_of = functools.cache(inspect.getsource)


class Fusable(MessagePassing):  # type: ignore[misc]
    """A layer that skips PyG's message passing whenever nothing would notice."""

    # Not those that PyG generates for the parent class: inherited, they would ignore `explain`.
    propagate, edge_updater = MessagePassing.propagate, MessagePassing.edge_updater
    _keeps_steps, _fusedmm_outcome = True, NOT_CALLED

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # PyG attaches generated steps to each class later, so only now do users' own stand out.
        mixins = [base for base in cls.__mro__ if not issubclass(base, MessagePassing)]
        if any(step in vars(base) for base in (cls, *mixins) for step in _STEPS):
            cls._keeps_steps = False
        after = cls.__mro__[cls.__mro__.index(Fusable) :]
        cls._pygs_forward = next(vars(base)["forward"] for base in after if "forward" in vars(base))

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

    def _traced(self, *arguments: Any) -> Any:
        """Run PyG's `forward`, fused as any other layer's is."""
        return forward_fused(self, type(self)._pygs_forward, arguments, {})

    def _if_small(self, x: Features, graph: Any, *others: Any, size: Size = None) -> Any:
        """Return the result of PyG's `forward` if that is the faster, and otherwise None."""
        is_list = type(graph) is Tensor and graph.layout == torch.strided and graph.ndim == 2
        if not is_list or graph.dtype is not torch.int64:
            return None
        if torch.compiler.is_compiling() or reduction_of(self) in ("max", "min"):
            return None
        if not _costs.is_small(self, graph.shape[1], x, _costs.result_width(self), False):
            return None
        if on_gpu(as_pair(x)[0]):
            return None
        self.__dict__[OUTCOME] = TOO_SMALL
        try:
            return self._pygs_forward(x, graph, *others)
        except (IndexError, RuntimeError):
            if self._can_fuse(x, graph, ("sum", "mean")):
                self._plan(x, graph, size)  # names a bad graph as it would a large one
            raise

    def _can_fuse(self, x: Features, graph: Graph, reductions: tuple[str, ...] = ("sum",)) -> bool:
        """Return whether a prebuilt kernel gives this call's result, with no hook passed by."""
        sides = [side for side in as_pair(x) if side is not None]
        return (
            self._keeps_steps
            and not self.explain
            and not _plain.is_needed()
            and not has_step_hooks(self)
            and reduction_of(self) in reductions
            and (self.flow == "source_to_target" or _is_reversible(x, graph))
            and self.node_dim in (0, -2)
            and all([_is_plain(side) for side in sides])  # noqa: C419
            and _can_plan(graph)
        )

    def _plan(
        self, x: Features, graph: Graph, size: Size = None, reads_values: bool = False
    ) -> tuple[Matrix, Tensor | None]:
        """Return the matrix whose rows receive the messages, and its values unless constant."""
        if not torch.compiler.is_compiling():
            self.__dict__[OUTCOME] = PREBUILT
        if isinstance(graph, Distributed):
            graph.check_model_of(self)
        counts = [None if side is None else side.shape[0] for side in as_pair(x)]
        if isinstance(graph, EdgeIndex):
            size, graph = graph.sparse_size(), graph.as_tensor()
        if is_edge_list(graph) and isinstance(graph, Tensor):
            stated = size or (None, None)
            sources: Any = counts[0] if stated[0] is None else stated[0]
            targets = counts[1] if stated[1] is None else stated[1]
            targets = sources if targets is None else targets
            handle = (graph_of if is_eager([graph]) else plan_edges)(graph, sources, targets)
            matrix, values = Matrix(handle, targets, sources, graph.shape[1]), None
        else:
            matrix, values = as_matrix(graph, reads_values)
        sizes = matrix.columns, matrix.rows
        for count, expected, role in zip(counts, sizes, ("source", "target"), strict=True):
            if count is not None and count != expected:
                raise ValueError(f"x has {count} {role} nodes; expected the graph's {expected}")
        if self.flow == "target_to_source":
            matrix = matrix._replace(handle=derived(matrix.handle, "transposed"))
        return matrix, values


def _can_plan(graph: object) -> bool:
    if isinstance(graph, Plan | Distributed):
        return True
    if not isinstance(graph, Tensor) or graph.device.type not in _DEVICES or graph.ndim != 2:
        return False
    if graph.layout == torch.strided:
        return True
    if graph.dense_dim():
        return False
    if graph.layout == torch.sparse_coo:  # PyG merges duplicates in some layers, but not in all
        return graph.is_coalesced() or _compat.stored_count(
            graph.detach().coalesce()
        ) == _compat.stored_count(graph)
    return graph.layout == torch.sparse_csr


def _is_reversible(x: Features, graph: Graph) -> bool:
    return isinstance(x, Tensor) and isinstance(graph, (Plan, Tensor)) and is_edge_list(graph)


def _is_plain(features: Tensor) -> bool:
    return (
        features.ndim == 2 and features.device.type in _DEVICES and features.dtype in FEATURE_DTYPES
    )


def as_pair(x: Features) -> tuple[Tensor, Tensor | None]:
    return (x, x) if isinstance(x, Tensor) else (x[0], x[1])


def is_edge_list(graph: Graph) -> bool:
    """Return whether PyG's rules for an ``edge_index`` apply to the graph, as they do to a plan.

    PyG has other rules for an adjacency.
    """
    return isinstance(graph, Plan | Distributed) or graph.layout == torch.strided


def for_pyg(graph: Graph, x: Features) -> Tensor | Distributed:
    """Return the graph in a form that PyG's own code takes."""
    if not isinstance(graph, Plan):
        return graph
    return edge_index_of(state_of(graph)).to(as_pair(x)[0].device)


def weights_for_pyg(graph: Graph, x: Tensor) -> Tensor | None:
    """Return the values of a plan or a distributed graph as edge weights, or None if all are 1."""
    if isinstance(graph, Distributed) and graph.has_values:
        return torch.tensor(graph.state.data, dtype=x.dtype, device=x.device)
    if not isinstance(graph, Plan) or (graph.data == 1).all():
        return None
    return torch.tensor(graph.data, dtype=x.dtype, device=x.device)


def size_for_pyg(graph: Graph, size: Size) -> Size:
    return (graph.shape[1], graph.shape[0]) if isinstance(graph, Plan) and size is None else size
