from collections.abc import Callable, Hashable
from typing import Any

from ._runtime import BUILT_SETS as BUILT_SETS
from ._runtime import HAS_OPENMP as HAS_OPENMP
from ._runtime import CallersTeam as CallersTeam
from ._runtime import adapt_threads as adapt_threads
from ._runtime import cpu_instruction_sets as cpu_instruction_sets
from ._runtime import note_main_thread as note_main_thread
from ._runtime import openmp_limit as openmp_limit
from ._runtime import processors as processors
from ._types import Array, Csr, DType

STREAMING_TASK_COSTS: dict[str, int]

def empty(shape: tuple[int, ...], dtype: DType) -> Array: ...
def array_over(
    owner: object, address: int, shape: tuple[int, ...], steps: tuple[int, ...], dtype: DType
) -> Array: ...
def advise_huge_pages(array: Array) -> None: ...
def has_plain_rows(array: Array) -> bool: ...
def starts_a_line(array: Array) -> bool: ...
def fingerprint(array: Array, thread_limit: Callable[[], int]) -> object: ...
def is_sound(structure: Csr, thread_limit: Callable[[], int]) -> bool: ...
def run(
    kernel: object,
    structure: Csr,
    stages: tuple[int, ...],
    x: Array | None,
    y: Array | None,
    values: Array | None,
    out: Array | None,
    heads: int,
    thread_limit: Callable[[], int],
    indices_copy: Array | None,
    extras: object,
    inner: object = None,
    prefetch: int | None = None,
    least_task_cost: int = 0,
    executable: Executable | None = None,
) -> bool: ...
def run_generated(
    kernel: object,
    structure: Csr,
    stages: int,
    arrays: list[Array],
    saved: Array | None,
    thread_limit: Callable[[], int],
    inner: object = None,
) -> Array | None: ...
def run_written(
    entry: int,
    layout: int,
    tasks: tuple[int, ...],
    x: Array,
    y: Array,
    out: Array,
    shared_bytes: int,
    scratch_bytes: int,
    starts_threads: bool,
    thread_limit: Callable[[], int],
    memory: Array | None = None,
) -> None: ...
def is_readable(A: object, storage: int) -> bool: ...
def multiply(
    kernels: object,
    A: object,
    storage: int,
    x: Array,
    out: Array,
    thread_limit: Callable[[], int],
    executable: Executable | None = None,
) -> bool: ...
def run_limit(
    kernel: object,
    structure: Csr,
    y: Array,
    thread_limit: Callable[[], int],
    prefetch_distance: int,
) -> None: ...

class Executable:
    def __init__(
        self,
        operands: tuple[object, ...],
        features: int,
        is_per_edge: bool,
        A: Csr,
        is_for_plan: bool,
    ) -> None: ...
    @property
    def kernel(self) -> object: ...

class Executables:
    def __init__(self, storage: int | None) -> None: ...
    def clear(self) -> None: ...
    def add(
        self, key: Hashable, A: object, operands: tuple[object, ...], executable: object
    ) -> None: ...
    def run(
        self,
        key: Hashable,
        A: object,
        operands: tuple[object, ...],
        thread_limit: Callable[[], int],
        out: object = None,
        empty: Callable[[tuple[int, ...], DType], Array] | None = None,
    ) -> Any: ...
