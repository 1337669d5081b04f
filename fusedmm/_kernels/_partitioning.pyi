from collections.abc import Iterable

from ._types import Array

def refine(
    starts: Array,
    columns: Array,
    weights: Array,
    sizes: Array,
    owners: Array,
    parts: int,
    prices: Iterable[float],
) -> None: ...
