"""fusedmm's kernels on PyTorch tensors, with gradients.

Each function takes the arguments of its namesake in `fusedmm`, less `out` and `workers`, and runs
on ``torch.get_num_threads()`` threads. `A` may also be a PyTorch CSR or COO tensor.
"""

# The files:
#   _functions, _edge_functions   the public functions
#   _operators                    the custom operators, and the one bridge to autograd
#   _edge_programs, _edge_capture an edge function as an operation, and within torch.compile
#   _plain, _interpreter          each operation's decomposition into ordinary PyTorch
#   _rules, _frames, _tracers     PyTorch's functions on expressions
#   _matrices, _graph_cache       plans for the graphs that a program holds
#   _handles, _loops              how a plan reaches an operator, and graphs derived from it
#   _arrays, _compat              what is known of tensors, and PyTorch's private names
#   fusion/                       the fusion compiler, and the back end of torch.compile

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
from .fusion.dynamo.records import explain  # noqa: E402

__all__ = [
    "additive_attention",
    "aggregate",
    "attention",
    "edge_dot",
    "edge_softmax",
    "edgewise",
    "explain",
    "from_edge_index",
    "fusedmm",
    "spmm",
]

_set_public_module(__name__, __all__)
