from collections.abc import Callable

from .._types import Array

def draw_edges(
    indptr: Array,
    indices: Array,
    ids: Array | None,
    rows: Array,
    most: int,
    seed: int,
    thread_limit: Callable[[], int],
    *,
    replaces: bool = False,
    weights: Array | None = None,
    running: Array | None = None,
    times: Array | None = None,
    deadlines: Array | None = None,
    takes_last: bool = False,
) -> tuple[Array, Array, Array]: ...
def running_sums(indptr: Array, weights: Array) -> Array: ...

class Places:
    def __init__(self, limit: int) -> None: ...
    def names(self) -> Array: ...
    def number(self, names: Array, keeps_repeats: bool = False) -> Array: ...
