from collections.abc import Iterable

from .._types import Array

def pairs(
    starts: Array, columns: Array, weights: Array, masses: Array, order: Array
) -> tuple[Array, int]: ...
def refine(
    starts: Array,
    columns: Array,
    weights: Array,
    sizes: Array,
    owners: Array,
    parts: int,
    prices: Iterable[float],
) -> None: ...
