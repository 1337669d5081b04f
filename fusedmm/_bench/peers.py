"""Other libraries doing the same work. Converting the inputs for them is never timed.

Each peer maps a work's name to the ways in which it can do it; the fastest one counts.
"""

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.sparse
import scipy.special

from fusedmm._core.aliases import Array
from fusedmm._core.threads import default_threads
from fusedmm._core.timing import Timed

from .inputs import Inputs

Ways = dict[str, list[Timed]]
Peer = Callable[[Inputs], Ways]

_GATHERED_ELEMENTS = 2**16  # NumPy is fastest on chunks that stay in cache


def _scipy(inputs: Inputs) -> Ways:
    A, X, Y = inputs.A, inputs.X, inputs.Y
    rows = A.tocoo().row
    step = max(1, _GATHERED_ELEMENTS // X.shape[1])

    def dots() -> Array:
        result = np.empty(A.nnz, np.float32)
        for start in range(0, A.nnz, step):
            part = slice(start, start + step)
            np.einsum(
                "ij,ij->i", X.take(rows[part], 0), Y.take(A.indices[part], 0), out=result[part]
            )
        return result

    def two_step() -> object:
        weights = scipy.special.expit(dots()) * A.data
        return scipy.sparse.csr_array((weights, A.indices, A.indptr), A.shape) @ Y

    return {"spmm": [lambda: A @ Y], "sddmm": [dots], "sigmoid": [two_step]}


def _mkl(inputs: Inputs) -> Ways:
    product = importlib.import_module("sparse_dot_mkl").dot_product_mkl
    A = scipy.sparse.csr_matrix(inputs.A)
    return {"spmm": [lambda: product(A, inputs.Y)]}


def _torch(inputs: Inputs) -> Ways:
    torch = importlib.import_module("torch")
    X, Y = torch.from_numpy(inputs.X), torch.from_numpy(inputs.Y)
    values = torch.from_numpy(inputs.A.data)

    def ways_with(index_dtype: type) -> Ways:
        indptr = torch.from_numpy(inputs.A.indptr.astype(index_dtype))
        indices = torch.from_numpy(inputs.A.indices.astype(index_dtype))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that sparse tensors are in beta
            A = torch.sparse_csr_tensor(indptr, indices, values, inputs.A.shape)

        def weights() -> object:
            sampled = torch.sparse.sampled_addmm(A, X, Y.T, beta=0)
            sampled.values().sigmoid_().mul_(values)
            return sampled

        return {
            "spmm": [lambda: A @ Y, lambda: torch.sparse.mm(A, Y, "sum")],
            "spmm max": [lambda: torch.sparse.mm(A, Y, "amax")],
            "sddmm": [lambda: torch.sparse.sampled_addmm(A, X, Y.T, beta=0).values()],
            "sigmoid": [lambda: weights() @ Y, lambda: torch.sparse.mm(weights(), Y, "sum")],
        }

    narrow, wide = ways_with(np.int32), ways_with(np.int64)
    return {work: narrow[work] + wide[work] for work in narrow}


def _dgl(inputs: Inputs) -> Ways:
    torch, dgl = importlib.import_module("torch"), importlib.import_module("dgl")
    entries = inputs.A.tocoo()
    graph = dgl.heterograph(  # a row is a destination
        {("column", "edge", "row"): (torch.tensor(entries.col), torch.tensor(entries.row))},
        {"row": entries.shape[0], "column": entries.shape[1]},
    )
    graph.create_formats_()
    X, Y = torch.from_numpy(inputs.X), torch.from_numpy(inputs.Y)
    values = torch.from_numpy(entries.data)[:, None]

    def sigmoid() -> object:
        return dgl.ops.u_mul_e_sum(graph, Y, dgl.ops.u_dot_v(graph, Y, X).sigmoid_().mul_(values))

    def attention() -> object:
        scores = dgl.ops.u_dot_v(graph, Y, X).mul_(X.shape[1] ** -0.5)
        return dgl.ops.u_mul_e_sum(graph, Y, dgl.ops.edge_softmax(graph, scores))

    return {
        "attention": [attention],
        "spmm": [lambda: dgl.ops.u_mul_e_sum(graph, Y, values)],
        "sddmm": [lambda: dgl.ops.u_dot_v(graph, Y, X)],
        "sigmoid": [sigmoid],
    }


def start_mkl() -> None:
    """Load MKL, and give it as many threads as fusedmm uses."""
    # pip puts the library where the loader does not look. GNU threading shares our runtime.
    for library in sorted(Path(sys.prefix, "lib").glob("libmkl_rt.so.*")):
        os.environ.setdefault("MKL_RT", str(library))
    os.environ.setdefault("MKL_THREADING_LAYER", "GNU")
    importlib.import_module("sparse_dot_mkl").mkl_set_num_threads(default_threads())


def _start_torch() -> None:
    threads = default_threads()  # first: importing PyTorch sets the OpenMP limit
    importlib.import_module("torch").set_num_threads(threads)


def _start_dgl() -> None:
    os.environ.setdefault("DGLBACKEND", "pytorch")
    importlib.import_module("dgl").utils.set_num_threads(default_threads())


_OPTIONAL_PEERS = (
    ("MKL", "sparse_dot_mkl", start_mkl, _mkl),
    ("PyTorch", "torch", _start_torch, _torch),
    ("DGL", "dgl", _start_dgl, _dgl),
)


def installed_peers() -> dict[str, Peer]:
    """Return the peers that can run here, each set to as many threads as fusedmm uses."""
    peers: dict[str, Peer] = {"SciPy": _scipy}
    for name, module, start, peer in _OPTIONAL_PEERS:
        spec = importlib.util.find_spec(module)
        if spec is not None and spec.origin is not None:  # a mere folder of that name has none
            try:
                start()
            except (ImportError, OSError) as error:
                print(f"{name} is installed but does not load: {error}", file=sys.stderr)
            else:
                peers[name] = peer
    return peers
