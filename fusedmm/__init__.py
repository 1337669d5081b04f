"""Fused sparse kernels for graph embedding, graph neural networks and sparse linear algebra."""

from ._agents import Agent, ChatServer
from ._aggregation import fusedmm, spmm, spmv
from ._attention import additive_attention, attention, edge_softmax
from ._core import system  # noqa: F401  (first: it looks for OpenMP before the kernels load it)
from ._core.pattern import AOp, MOp, Pattern, ROp, SOp, VOp
from ._core.schedule import Schedule
from ._edge_functions import aggregate, cols, edges, edgewise, generated_source, rows
from ._graphs.embedding import embed, layout
from ._graphs.reading import read_graph
from ._plan import Plan, plan
from ._reorder import reorder
from ._sampling import edge_dot, sddmm
from ._spgemm import spgemm
from ._tune import tune

__version__ = "0.1.0"

__all__ = [
    "AOp",
    "Agent",
    "ChatServer",
    "MOp",
    "Pattern",
    "Plan",
    "ROp",
    "SOp",
    "Schedule",
    "VOp",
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

# Pickles name these classes; the public path lets the private modules move.
for _public in (AOp, Agent, ChatServer, MOp, Pattern, Plan, ROp, Schedule, SOp, VOp):
    _public.__module__ = __name__
del _public
