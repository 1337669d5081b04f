from collections.abc import Callable

from ._types import Array, DType

def group_by_row(
    row_count: int,
    rows: Array,
    columns: Array,
    is_compressed: bool,
    thread_limit: Callable[[], int],
) -> tuple[Array, Array, Array] | None: ...
def reordered(values: Array, ids: Array, thread_limit: Callable[[], int]) -> Array: ...
def copied(array: Array, dtype: DType, thread_limit: Callable[[], int]) -> Array: ...
def pack(source: Array, target: Array, thread_limit: Callable[[], int]) -> None: ...
