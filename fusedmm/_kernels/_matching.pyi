from ._types import Array

def pairs(
    starts: Array, columns: Array, weights: Array, masses: Array, order: Array
) -> tuple[Array, int]: ...
