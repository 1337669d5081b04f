"""What every operator needs to know of tensors."""

import torch
from torch import Tensor

from fusedmm._core import devices
from fusedmm._core.aliases import Limit
from fusedmm._core.tensors import check_device
from fusedmm._core.threads import thread_limit
from fusedmm._kernels import driver

FEATURE_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
# The fusion compiler has not yet run on a GPU, so only its tests switch it on there.
FUSES_ON_GPU = False


def dense_tensor(given: object, name: str) -> Tensor:
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} is of type {type(given).__name__}; expected a tensor")
    if given.layout != torch.strided:
        raise TypeError(f"{name} has layout {given.layout}; expected a dense tensor")
    check_device(given, name)
    return given


def on_gpu(tensor: Tensor) -> bool:
    return devices.is_gpu_tensor(tensor)


def is_fused_where(tensor: Tensor) -> bool:
    """Return whether the fusion compiler works on this tensor's device."""
    if on_gpu(tensor):
        return FUSES_ON_GPU and not torch.is_autocast_enabled("cuda")
    return tensor.is_cpu


def threads() -> Limit:
    return driver.CallersTeam(thread_limit(torch.get_num_threads()))


def real_dtype(element: torch.dtype) -> torch.dtype:
    """Return the dtype that the kernels compute in, for features of this dtype."""
    return torch.promote_types(element, torch.float32)


def wants_gradient(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(o is not None and o.requires_grad for o in operands)
