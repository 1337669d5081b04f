"""Reads PyTorch's tensors as constants, without importing PyTorch."""

import sys
from typing import Any

from .aliases import Array


def refuse_gradient(given: object, name: str) -> None:
    if getattr(given, "requires_grad", False):
        raise ValueError(
            f"{name} requires grad, which would be lost; expected a constant. The functions of "
            "fusedmm.torch have gradients, and take edge values that need one as values="
        )


def is_sparse_tensor(given: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(given, torch.Tensor) and given.layout != torch.strided


def check_device(tensor: Any, name: str) -> None:
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}; expected the CPU or a CUDA device")


def _check_readable(A: Any) -> None:
    if str(A.layout) not in ("torch.sparse_csr", "torch.sparse_coo"):
        raise TypeError(f"A has layout {A.layout}; expected torch.sparse_csr or torch.sparse_coo")
    if A.ndim != 2 or A.dense_dim():
        raise ValueError(f"A has shape {tuple(A.shape)}; expected two dimensions, both sparse")
    check_device(A, "A")


def index_tensors(A: Any) -> tuple[Any, Any]:
    """The rows and columns of a COO tensor, or the indptr and indices of a CSR one."""
    _check_readable(A)
    lines, columns = A._indices() if A.is_sparse else (A.crow_indices(), A.col_indices())
    return lines, columns


def stored_values(A: Any) -> Any:
    """In stored order, duplicates kept, with no gradient."""
    _check_readable(A)
    return A._values() if A.is_sparse else A.values().detach()


def constant_array(values: Any) -> Array:
    narrow = values.is_floating_point() and values.element_size() < 4
    array: Array = (values.float() if narrow else values).numpy(force=True)
    return array
