"""Reads and makes PyTorch's tensors, without importing PyTorch.

``Tensor.numpy`` and ``torch.from_numpy`` leave a storage that can never be resized, and reversible
networks free their activations by resizing. So arrays view a tensor's memory by its address, and
PyTorch allocates the results. Such a view must not outlive the call, as a resize would move it.
"""

import functools
import sys
from typing import Any

import numpy as np

from fusedmm._kernels import driver

from .aliases import Array, DType
from .dtypes import BFLOAT16_BITS, name_of


def refuse_gradient(operand: object, name: str) -> None:
    if getattr(operand, "requires_grad", False):
        raise ValueError(
            f"{name} requires grad, which would be lost; expected a constant. The functions of "
            "fusedmm.torch have gradients, and take edge values that need one as values="
        )


def is_sparse_tensor(operand: object) -> bool:
    torch = sys.modules.get("torch")
    return (
        torch is not None and isinstance(operand, torch.Tensor) and operand.layout != torch.strided
    )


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
    """Return the rows and columns of a COO tensor, or the indptr and indices of a CSR one."""
    _check_readable(A)
    lines, columns = A._indices() if A.is_sparse else (A.crow_indices(), A.col_indices())
    return lines, columns


def stored_values(A: Any) -> Any:
    """Return a sparse tensor's values in stored order, with duplicates and with no gradient."""
    _check_readable(A)
    return A._values() if A.is_sparse else A.values().detach()


@functools.cache
def numpy_dtype(dtype: Any) -> DType:
    """Return the NumPy dtype for one of PyTorch's. That of bfloat16 holds only its bits."""
    name = str(dtype).removeprefix("torch.")
    return BFLOAT16_BITS if name == "bfloat16" else np.dtype(name)


@functools.cache
def _torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], name_of(dtype))


def _array_over(tensor: Any) -> Array:
    """View a plain CPU tensor, which becomes the array's ``base``."""
    dtype, shape = numpy_dtype(tensor.dtype), tuple(tensor.shape)
    return driver.array_over(tensor, tensor.data_ptr(), shape, tensor.stride(), dtype)


def _as_array(tensor: Any) -> Array:
    """View the tensor's values where they lie in the host's memory, and otherwise copy them."""
    torch, tensor = sys.modules["torch"], tensor.detach()
    is_direct = tensor.is_cpu and not (tensor.is_neg() or tensor.is_conj())
    if type(tensor) is torch.Tensor and is_direct and not torch.jit.is_tracing():
        return _array_over(tensor)
    copy = tensor.to("cpu", copy=True)
    is_bits = copy.dtype == torch.bfloat16
    array: Array = (copy.view(torch.int16) if is_bits else copy).numpy(force=True)
    return array.view(BFLOAT16_BITS) if is_bits else array


def constant_array(values: Any) -> Array:
    """Return the values as an array, with those of 16 bits or fewer widened to float32."""
    narrow = values.is_floating_point() and values.element_size() < 4
    return _as_array(values.float() if narrow else values)


def dense_array(tensor: Any, name: str) -> Array:
    """Return the values in their own dtype if NumPy has it, and otherwise as float32."""
    if is_sparse_tensor(tensor):
        raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
    check_device(tensor, name)
    is_float16 = tensor.dtype == sys.modules["torch"].float16
    return _as_array(tensor) if is_float16 else constant_array(tensor)


def shared_array(tensor: Any, name: str = "the tensor") -> Array:
    """View a tensor on the CPU, whether or not it requires grad."""
    if not tensor.is_cpu:
        raise ValueError(f"{name} is on {tensor.device}; expected the CPU, like the operands")
    if tensor.layout != sys.modules["torch"].strided:
        raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
    if tensor.dtype.is_floating_point and tensor.dtype.itemsize < 2:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected real numbers of 16 to 64 bits")
    return _as_array(tensor)


def empty_in_torch(shape: tuple[int, ...], dtype: DType) -> Array:
    """Allocate an array that `shared_tensor` can hand over without a copy."""
    array = _array_over(sys.modules["torch"].empty(shape, dtype=_torch_dtype(dtype), device="cpu"))
    driver.advise_huge_pages(array)
    return array


def shared_tensor(array: Array) -> Any:
    """Return the tensor that the array views, or a copy if the memory is NumPy's."""
    if not isinstance(array.base, sys.modules["torch"].Tensor):
        copy = empty_in_torch(array.shape, array.dtype)
        copy[...] = array
        return copy.base
    return array.base
