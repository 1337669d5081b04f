"""PyG on fused kernels: call `fuse` on a model, and use it as before.

Six layers can also be imported from here instead of `torch_geometric.nn`. Each is a subclass of its
namesake, with the same constructor, parameters and results.
"""

# Fusing any layer, with the compiler in torch/fusion
#     _fusing       fuse and unfuse, which take over a layer's methods
#     _call         one call of a fused layer
#     _adjacency    graphs in other forms than an edge_index
#     _transforms   caches PyG's transforms of a graph, such as gcn_norm
#     _relational   runs RGCNConv on typed edges
#     _stock        tells PyG's own code from a user's
#     _costs        decides where PyG's code is faster
#     _holders      finds the modules that hold layers
#     _outcome      report
# Six common layers, which need no tracing
#     _prebuilt     runs PyG's forward with a prebuilt kernel for each step
#     _planning     plans their graphs, in every form
#     _layers       the six as classes
# Sampling
#     _sampling/    the loaders, and negative_sampling

from fusedmm._core.exports import set_public_module as _set_public_module
from fusedmm._core.extras import require

require("torch_geometric", "fusedmm.pyg", extra="pyg")

from ._fusing import _restored, fuse, unfuse  # noqa: E402
from ._layers import GATConv, GATv2Conv, GCNConv, GINConv, SAGEConv, TransformerConv  # noqa: E402
from ._outcome import report  # noqa: E402
from ._sampling.loaders import LinkNeighborLoader, NeighborLoader  # noqa: E402
from ._sampling.negatives import negative_sampling  # noqa: E402

__all__ = [
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "LinkNeighborLoader",
    "NeighborLoader",
    "SAGEConv",
    "TransformerConv",
    "fuse",
    "negative_sampling",
    "report",
    "unfuse",
]

_set_public_module(__name__, [*__all__, _restored.__name__])  # pickled models name `_restored`
