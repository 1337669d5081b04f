"""PyG's layers on fused kernels: import them from here instead of `torch_geometric.nn`.

Each is a subclass of its namesake, with the same constructor, parameters and results. The graph may
be an ``edge_index``, a sparse adjacency or a `fusedmm.Plan`. What cannot be fused runs on PyG's own
code.
"""

from fusedmm._core.extras import require

require("torch_geometric", "fusedmm.pyg", extra="pyg")

from ._attention import GATConv, GATv2Conv, TransformerConv  # noqa: E402
from ._convolution import GCNConv, GINConv, SAGEConv  # noqa: E402

__all__ = ["GATConv", "GATv2Conv", "GCNConv", "GINConv", "SAGEConv", "TransformerConv"]

# Pickled models name these classes; the public path lets the private modules move.
for _layer in (GATConv, GATv2Conv, GCNConv, GINConv, SAGEConv, TransformerConv):
    _layer.__module__ = __name__
del _layer
