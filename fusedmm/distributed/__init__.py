"""Exact training on a graph whose vertices are shared out among the ranks of torch.distributed.

Each rank owns the rows of its vertices. Before a kernel runs, it receives the remote rows that they
read, as in PETSc's ``MatMult``; the backward pass sends those rows' gradients back the same way.
Every rank must make the same calls in the same order.
"""

# The graph
#     _loading   distribute, save_shards and load_shard
#     _shards    cuts out one rank's arrays, and stores them
#     _graph     DistributedGraph, which runs each operation on one rank's rows
#     _halo      exchanges the remote rows
#     _product   overlaps that exchange with a sparse product
# Models and layers
#     _models    runs a fused model's call on one rank
#     _layers    runs any PyG layer's own forward
#     _sources   follows what a layer does with its edges' sources
#     _norms     takes a norm's statistics over all ranks
#     _draws     gives each rank its own random numbers
# Refusing work that would see only one rank
#     _tracking  follows which tensors have a row for each vertex or edge
#     _axes      works out what a PyTorch function does to that axis
#     _counts    keeps one rank's lengths out of formulas

from fusedmm._core.exports import set_public_module as _set_public_module
from fusedmm._core.extras import require

require("torch", "fusedmm.distributed", extra="torch")

from ._graph import DistributedGraph  # noqa: E402
from ._loading import distribute, load_shard, save_shards  # noqa: E402

__all__ = ["DistributedGraph", "distribute", "load_shard", "save_shards"]

_set_public_module(__name__, __all__)
