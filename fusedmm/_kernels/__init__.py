"""This package is the compiled engine: a thread runtime, a driver, and the kernels that they run.

It chooses the instruction set, and loads each element type's kernels on first use. Each .pyx file
is a module, and a large one has its parts in a folder.

_runtime    runtime/  runs parallel loops; it alone has OpenMP, and it knows no arithmetic
_driver     driver/   describes a kernel's operands, and cuts the matrix into tasks for the runtime
_stages     stages/   holds the serial kernels, and knows no threads
_products   products/ multiplies SciPy's other formats, and complex numbers and integers
_spgemm     spgemm/   multiplies two sparse matrices
_diagonals            writes a DIA matrix, or the product of two, as CSR
_slices     formats/  builds a plan's sliced formats
_structure            measures and reorders a matrix for the planner
_sort                 converts, copies and packs arrays
graph/                has a module for each graph algorithm

Modules call each other through the .pxd files. _runtime.pxd is the way to threads without the GIL.
job.pxd has the arguments of each family of kernels, and schedule.pxd cuts tasks. edge_stages.h is
the contract with the code that is generated for an edge function.

A kernel in stages/ walks its task in blocks of edges (block.pxi), and runs the stages on each
block: score.pxi, then aggregate.pxi. The commonest sums take a direct CSR loop (direct_rows.pxi).
With several heads, the stages pass tables (tables.pxi). Attention and the gradients run the same
stages on two sets of operands (frame.pxi). ``_stages`` is built over the primitives in simd/, once
for each instruction set and element type, and once more to widen float32 as it loads.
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
    "graph_kernels",
    "group_by_row",
    "instruction_set",
    "kernels_for",
    "pack",
    "products",
    "reordered",
    "slices",
    "structure",
]

Kernel = Literal[
    "ROWS",
    "VECTOR",
    "PANELS",
    "SLICES",
    "DIAGONALS",
    "EDGES",
    "EDGE_LIST",
    "ATTENTION",
    "SOFTMAX",
    "WINNERS",
    "ATTENTION_GRADIENT",
    "SOFTMAX_GRADIENT",
    "WINNERS_GRADIENT",
    "PATTERN_GRADIENT",
]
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
    """Load the kernels for this dtype. With `widens`, they read float32 and compute in float64."""
    name = "widened" if widens else "bfloat16" if element.kind == "V" else element.name
    with between_forks():
        return importlib.import_module(f"._stages_{instruction_set}_{name}", __name__)


@functools.cache
def products(name: Literal["_diagonals", "_products"]) -> ModuleType:
    """Load a module that multiplies any kind of number, as built for the chosen instruction set."""
    with between_forks():
        return importlib.import_module(f".{name}_{instruction_set}", __name__)


def graph_kernels(name: str, element: str = "float32") -> ModuleType:
    """Load a module of graph/ that is built for each instruction set."""
    with between_forks():
        return importlib.import_module(f".graph.{name}_{instruction_set}_{element}", __name__)
