"""From a call's operands to its back end."""

from collections.abc import Sequence
from typing import Any

from fusedmm._core.aliases import Limit
from fusedmm._core.devices import gpu_operands
from fusedmm._core.threads import default_threads
from fusedmm._ops.operation import Policy

from .backend import Backend
from .cpu.backend import Cpu


def backend_for(
    operands: Sequence[Any], limit: Limit = default_threads, policy: Policy = Policy.NUMPY
) -> Backend:
    if on_gpu := gpu_operands(operands):
        from .cuda.backend import Cuda  # only now, as it imports CuPy

        return Cuda(on_gpu, policy)
    return Cpu(limit, policy)
