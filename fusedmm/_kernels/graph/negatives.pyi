import enum
from collections.abc import Callable

from .._types import Array

class Pairs(enum.IntEnum):
    BIPARTITE = 0
    DIRECTED = 1
    UNDIRECTED = 2

class AbsentPairs:
    count: int
    def __init__(self, ends: Array, sources: int, targets: int, pairs: Pairs) -> None: ...
    def draw(self, ends: Array, seed: int, thread_limit: Callable[[], int]) -> None: ...
