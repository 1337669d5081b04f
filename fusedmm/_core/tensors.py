"""Reads and makes PyTorch's tensors, without importing PyTorch."""

import sys
from typing import Any, cast

from .aliases import Array
from .dtypes import BFLOAT16_BITS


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


def dense_array(tensor: Any, name: str) -> Array:
    """With its dtype, if NumPy has that, and otherwise as float32."""
    if is_sparse_tensor(tensor):
        raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
    check_device(tensor, name)
    is_float16 = tensor.dtype == sys.modules["torch"].float16
    array: Array = tensor.numpy(force=True) if is_float16 else constant_array(tensor)
    return array


def shared_array(tensor: Any, name: str = "the tensor") -> Array:
    """A view of a tensor on the CPU, whether or not it requires grad."""
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on {tensor.device}; expected the CPU, like the operands")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
    if tensor.dtype.is_floating_point and tensor.dtype.itemsize < 2:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected real numbers of 16 to 64 bits")
    if tensor.dtype != torch.bfloat16:
        return cast(Array, tensor.numpy(force=True))
    bits: Array = tensor.detach().resolve_neg().view(torch.int16).numpy()
    return bits.view(BFLOAT16_BITS)


def shared_tensor(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16_BITS:
        return torch.from_numpy(array.view("i2")).view(torch.bfloat16)
    return torch.from_numpy(array)
