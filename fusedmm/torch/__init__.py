"""fusedmm's kernels on PyTorch tensors, with gradients.

Each function takes the arguments of its namesake in `fusedmm`, less `out` and `workers`, and runs
on ``torch.get_num_threads()`` threads. `A` may also be a PyTorch CSR or COO tensor.
"""

from fusedmm._core.exports import set_public_module as _set_public_module
from fusedmm._core.extras import require

require("torch", "fusedmm.torch", extra="torch")

from ._edge_functions import aggregate, edgewise  # noqa: E402
from ._functions import (  # noqa: E402
    additive_attention,
    attention,
    edge_dot,
    edge_softmax,
    fusedmm,
    spmm,
)
from ._matrices import from_edge_index  # noqa: E402

__all__ = [
    "additive_attention",
    "aggregate",
    "attention",
    "edge_dot",
    "edge_softmax",
    "edgewise",
    "from_edge_index",
    "fusedmm",
    "spmm",
]

_set_public_module(__name__, __all__)
