"""Tensors as arrays and back, sharing their memory, and what else every operator needs."""

from typing import Any, NoReturn, overload

import torch
from torch import Tensor

from fusedmm._core import devices
from fusedmm._core.aliases import Array, Limit
from fusedmm._core.dtypes import BFLOAT16_BITS
from fusedmm._core.tensors import check_device
from fusedmm._core.threads import thread_limit
from fusedmm._kernels import driver

FEATURE_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def dense_tensor(given: object, name: str) -> Tensor:
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} is of type {type(given).__name__}; expected a tensor")
    if given.layout != torch.strided:
        raise TypeError(f"{name} has layout {given.layout}; expected a dense tensor")
    check_device(given, name)
    return given


def on_gpu(*tensors: Tensor | None) -> bool:
    given = [tensor for tensor in tensors if tensor is not None]
    if any([tensor.device != given[0].device for tensor in given]):  # noqa: C419
        places = " and ".join(sorted({str(tensor.device) for tensor in given}))
        raise ValueError(f"the operands are on {places}; expected all on one device")
    return devices.is_gpu_tensor(given[0])


@overload
def array(tensor: Tensor) -> Array: ...
@overload
def array(tensor: None) -> None: ...
def array(tensor: Tensor | None) -> Array | None:
    if tensor is None:
        return None
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(BFLOAT16_BITS)
    return tensor.numpy(force=True)


def tensor(result: Array) -> Tensor:
    if result.dtype == BFLOAT16_BITS:
        return torch.from_numpy(result.view("i2")).view(torch.bfloat16)
    return torch.from_numpy(result)


def threads() -> Limit:
    return driver.CallersTeam(thread_limit(torch.get_num_threads()))


def real_dtype(element: torch.dtype) -> torch.dtype:
    """What the kernels compute in, for features of this dtype."""
    return torch.promote_types(element, torch.float32)


def wants_gradient(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(o is not None and o.requires_grad for o in operands)


def fake_gradients(operands: tuple[Tensor | None, ...], wanted: list[bool]) -> list[Tensor]:
    pairs = zip(operands, wanted, strict=True)
    return [
        operand.new_empty(operand.shape)
        for operand, wants in pairs
        if wants and operand is not None
    ]


def in_their_places(gradients: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
    """Operators return only the gradients that are wanted."""
    remaining = iter(gradients)
    return [next(remaining) if wants else None for wants in wanted]


def second_derivative_error(function: str) -> NotImplementedError:
    return NotImplementedError(
        f"fusedmm.torch.{function} has no second derivative; only spmm with reduce='sum' or "
        "'mean', and edge_dot, have one, and only on the CPU"
    )


def refuse_second_derivative(gradient_operator: Any, function: str) -> None:
    def refuse(ctx: Any, *gradients: Any) -> NoReturn:
        raise second_derivative_error(function)

    gradient_operator.register_autograd(refuse)
