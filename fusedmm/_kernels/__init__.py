"""The compiled engine: one driver, and serial kernels for each instruction set.

Each .pyx file is a module, and its parts lie in a folder.

``_driver`` (driver/) cuts the matrix into tasks (schedule.pxi) and hands them to threads
(team.pxi), which claim them (shares.pxi), wait between calls (crew.pxi) and are called only while
they help (ledger.pxi). It is the only code with OpenMP in it, and it knows no arithmetic.

``_stages`` (stages/) holds the kernels, and knows no threads. job.pxd is the contract between the
two. A kernel walks its task in blocks of edges (block.pxi), and runs the stages on each block:
score.pxi, then aggregate.pxi. The commonest sums skip the blocks (lean_rows.pxi). With several
heads, the stages pass tables (tables.pxi). Attention and the gradients run the same stages on two
sets of operands (frame.pxi). scatter.pxi multiplies by a transpose that is never built. ``_stages``
is built over the primitives in simd/, once for each instruction set and element type, and once more
to widen float32 as it loads. This module chooses the set, and loads each type on first use.
``_forces`` is built for each set too, and serves drawings.

The rest is scalar code. ``_spgemm`` (spgemm/) multiplies matrices. ``_sort`` converts and packs.
``_structure`` and ``_slices`` (layouts/) serve plans. ``_edges``, ``_communities``, ``_matching``,
``_neighbours`` and ``_partitioning`` serve graphs.
"""

import functools
import importlib
import os
from types import ModuleType
from typing import Literal

import numpy as np

from fusedmm._core.forks import between_forks

try:
    from . import _driver as driver
    from . import _slices as slices
    from . import _structure as structure
    from ._sort import copied, group_by_row, pack, reordered
    from ._spgemm import KnownProduct, Multiplication
except ImportError as error:
    raise ImportError(
        f"fusedmm's compiled modules could not be loaded from {os.path.dirname(__file__)}. If that "
        "is a source checkout, run Python from another folder or install it in editable mode."
    ) from error

__all__ = [
    "INSTRUCTION_SETS",
    "Kernel",
    "KnownProduct",
    "Multiplication",
    "copied",
    "driver",
    "forces",
    "group_by_row",
    "instruction_set",
    "kernels_for",
    "pack",
    "reordered",
    "slices",
    "structure",
]

Kernel = Literal[
    "ROWS", "VECTOR", "PANELS", "SLICES", "DIAGONALS", "EDGES", "ATTENTION", "SOFTMAX", "WINNERS",
    "ATTENTION_GRADIENT", "SOFTMAX_GRADIENT", "WINNERS_GRADIENT", "PATTERN_GRADIENT",
]  # fmt: skip
INSTRUCTION_SETS = ("avx512", "avx2", "baseline")


def _choose_instruction_set(forced: str) -> str:
    supported = driver.cpu_instruction_sets()
    if forced and forced not in INSTRUCTION_SETS:
        raise ImportError(
            f"FUSEDMM_ISA is {forced!r}; expected one of {', '.join(INSTRUCTION_SETS)}"
        )
    if forced and forced not in supported:
        raise ImportError(
            f"FUSEDMM_ISA is {forced!r}, which this CPU lacks; it supports {', '.join(supported)}"
        )
    wanted = [forced] if forced else supported
    for name in wanted:
        if name in driver.BUILT_SETS:
            return name
    raise ImportError(f"fusedmm was built without {' and '.join(wanted)}: see the x86_sets option")


instruction_set = _choose_instruction_set(os.environ.get("FUSEDMM_ISA", ""))


@functools.cache
def kernels_for(element: np.dtype[np.generic], widens: bool = False) -> ModuleType:
    """The kernels that read features of this dtype; or float32 ones, for float64 results."""
    name = "widened" if widens else "bfloat16" if element.kind == "V" else element.name
    with between_forks():
        return importlib.import_module(f"._stages_{instruction_set}_{name}", __name__)


def forces() -> ModuleType:
    with between_forks():
        return importlib.import_module(f"._forces_{instruction_set}", __name__)
