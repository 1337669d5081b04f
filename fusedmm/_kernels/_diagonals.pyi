from collections.abc import Callable

from ._types import Array

def multiply(
    shape: tuple[int, int],
    inner: int,
    a: Array,
    a_offsets: Array,
    b: Array | None,
    b_offsets: Array,
    thread_limit: Callable[[], int],
) -> tuple[Array, Array, Array] | None: ...
