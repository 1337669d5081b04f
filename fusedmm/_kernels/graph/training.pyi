from collections.abc import Callable
from types import ModuleType

from .._types import Array, Csr

class Training:
    def __init__(
        self,
        kernels: ModuleType,
        structure: Csr,
        weights: Array | None,
        walk_starts: Array | None,
        stages: tuple[int, ...],
        Z: Array,
        settings: object,
        seed: int,
        thread_limit: Callable[[], int],
    ) -> None: ...
    @property
    def epoch(self) -> int: ...
    def advance(self, epochs: int, seconds: float) -> bool: ...
