"""Exact training on a graph whose vertices are shared out among the ranks of torch.distributed.

Each rank owns the rows of its vertices. Before a kernel runs, it receives the remote rows that they
read, as in PETSc's ``MatMult``; the backward pass sends those rows' gradients back the same way.
Every rank must make the same calls in the same order.
"""

from fusedmm._core.exports import set_public_module as _set_public_module
from fusedmm._core.extras import require

require("torch", "fusedmm.distributed", extra="torch")

from ._graph import DistributedGraph  # noqa: E402
from ._loading import distribute, load_shard, save_shards  # noqa: E402

__all__ = ["DistributedGraph", "distribute", "load_shard", "save_shards"]

_set_public_module(__name__, __all__)
