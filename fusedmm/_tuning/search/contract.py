"""One case of the contract: its constants, and the whole source around an agent's code."""

import dataclasses
import re
from pathlib import Path

import numpy as np

from fusedmm import _kernels
from fusedmm._api.plan import Plan, state_of
from fusedmm._backends.cpu.codegen.target import Target
from fusedmm._backends.cuda.sources import BLOCK
from fusedmm._core.aliases import DType
from fusedmm._planning.outcomes import FIRST_LINE, Outcome, Problem
from fusedmm._planning.state import PlanState

_HERE, _KERNELS = Path(__file__).parent, Path(_kernels.__file__).parent

_HOST_HEADERS = "".join(
    f"#include <{name}.h>\n" for name in ("math", "stddef", "stdint", "stdlib", "string")
)
_DEVICE_TYPES = """typedef long long int64_t; typedef unsigned long long uint64_t;
typedef int int32_t; typedef unsigned uint32_t; typedef short int16_t;
typedef unsigned short uint16_t; typedef signed char int8_t; typedef unsigned char uint8_t;
"""


def _flattened(header: Path) -> str:
    """Return a header's text, with its local includes written out."""
    text = header.read_text(encoding="ascii")
    return re.sub(r'#include "(.*)"', lambda match: _flattened(header.with_name(match[1])), text)


@dataclasses.dataclass(frozen=True)
class Case:
    """All that a child process is told. The values of both plans are not the user's."""

    plan: Plan  # tuned
    problem: Problem
    other: Plan | None  # B
    hardware: str
    gpu: int | None
    offset: int = 0  # of the user's features, in bytes from the start of a cache line

    @property
    def A(self) -> PlanState:
        return state_of(self.plan)

    @property
    def B(self) -> PlanState | None:
        return None if self.other is None else state_of(self.other)

    def with_kernel(self, state: PlanState, source: str) -> PlanState:
        """Return the state with this source as its kernel for the case's problem."""
        outcomes = {(self.hardware, self.problem): Outcome("", source)}
        return state.with_choices(state.choices._replace(outcomes=outcomes))

    @property
    def dtype(self) -> DType:
        return np.dtype(self.problem.dtype)

    @property
    def target(self) -> Target:
        return Target(_kernels.instruction_set, self.dtype)

    def declarations(self) -> str:
        """Return the part of the source that the agent is shown."""
        sizes = {"ROWS": self.plan.shape[0], "COLUMNS": self.plan.shape[1], "EDGES": self.plan.nnz}
        if self.other is None:
            sizes["WIDTH"] = self.problem.width
        else:
            sizes |= {"B_COLUMNS": self.other.shape[1], "B_EDGES": self.other.nnz}
        if self.gpu is not None:
            sizes["THREADS"] = BLOCK
        defined = "".join(f"#define {name} {size}LL\n" for name, size in sizes.items())
        real = "float" if self.dtype == np.float32 else "double"
        return f"typedef {real} real;\n{defined}\n{_flattened(_HERE / 'contract.h')}"

    def source_around(self, code: str) -> str:
        """Return the whole source file: the headers, the declarations and the agent's code."""
        if self.gpu is None:
            start = (
                f"#define ON_GPU 0\n#define FM_KERNEL static inline\n{_HOST_HEADERS}"
                f"#define FM_VECTOR_BYTES {self.target.vector_bytes}\n"
                f"#define FM_ELEMENT FM_{self.dtype.name.upper()}\n"
                f"{_flattened(_KERNELS / 'simd/vector.h')}"
            )
        else:
            start = (
                f"#define ON_GPU 1\n#if HOST_PART\n#define FM_KERNEL\n{_HOST_HEADERS}#else\n"
                f"#define FM_KERNEL static __device__ __forceinline__\n{_DEVICE_TYPES}#endif\n"
            )
        plain = code.encode("ascii", "replace").decode()
        return f"{start}{self.declarations()}{_flattened(_HERE / 'entries.h')}{FIRST_LINE}{plain}\n"
