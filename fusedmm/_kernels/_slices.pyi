from collections.abc import Callable

from ._types import Array

LONGEST_SLICED: int

class Slices:
    steps: Array
    row_ids: Array
    first_columns: Array
    columns: Array
    def __init__(
        self, indptr: Array, indices: Array, height: int, thread_limit: Callable[[], int]
    ) -> None: ...
    def arrange(self, values: Array, thread_limit: Callable[[], int]) -> Array: ...

class Diagonals:
    steps: Array
    columns: Array
    def __init__(
        self, indptr: Array, indices: Array, height: int, thread_limit: Callable[[], int]
    ) -> None: ...
    def arrange(self, values: Array, thread_limit: Callable[[], int]) -> Array: ...

def slice_padding(indptr: Array, indices: Array, height: int, every: int) -> float: ...
def diagonal_padding(indptr: Array, indices: Array, height: int, every: int) -> float: ...
