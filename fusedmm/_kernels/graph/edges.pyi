from concurrent.futures import Executor

from .._types import Array

def edges_by_row(
    ends: Array, weights: Array | None, size: int, directed: bool, merging: int, pool: Executor
) -> tuple[Array, Array, Array, int, int]: ...
