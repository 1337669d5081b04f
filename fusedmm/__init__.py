"""Fused sparse kernels for graph embedding, graph neural networks and sparse linear algebra."""

from ._core import system as _system  # noqa: F401  (looks for OpenMP before the kernels load it)

# isort: split
from ._api.accelerated import accelerate
from ._api.aggregation import fusedmm, spmm, spmv
from ._api.attention import additive_attention, attention, edge_softmax
from ._api.edge_functions import aggregate, cols, edges, edgewise, generated_source, rows
from ._api.plan import Plan, plan
from ._api.sampling import edge_dot, sddmm
from ._api.spgemm import spgemm
from ._core.exports import set_public_module as _set_public_module
from ._core.pattern import AOp, MOp, Pattern, ROp, SOp, VOp
from ._core.schedule import Schedule
from ._graphs.embedding.functions import embed
from ._graphs.embedding.layouts import layout
from ._graphs.partitioning import partition
from ._graphs.reorder import reorder
from ._io.options import GraphFileWarning
from ._io.reading import read_graph
from ._tuning.agents import Agent, ChatServer
from ._tuning.tune import tune

__version__ = "0.1.0"

__all__ = [
    "AOp",
    "Agent",
    "ChatServer",
    "GraphFileWarning",
    "MOp",
    "Pattern",
    "Plan",
    "ROp",
    "SOp",
    "Schedule",
    "VOp",
    "accelerate",
    "additive_attention",
    "aggregate",
    "attention",
    "cols",
    "edge_dot",
    "edge_softmax",
    "edges",
    "edgewise",
    "embed",
    "fusedmm",
    "generated_source",
    "layout",
    "partition",
    "plan",
    "read_graph",
    "reorder",
    "rows",
    "sddmm",
    "spgemm",
    "spmm",
    "spmv",
    "tune",
]

_set_public_module(__name__, __all__)
