from collections.abc import Callable

from ._types import Array, Csr

class Multiplication:
    def __init__(
        self,
        A: Csr,
        B: Csr,
        mask: Csr | None,
        exclude: Csr | None,
        top_k: int,
        thread_limit: Callable[[], int],
    ) -> None: ...
    @property
    def products(self) -> int: ...
    @property
    def room(self) -> int: ...
    def fewest_entries(self, lengths: Array) -> int: ...
    def prepare(self, dense_from: int) -> None: ...
    def count(self) -> None: ...
    def multiply(
        self,
        a_values: Array,
        B: Csr,
        b_values: Array,
        sorts_indices: bool,
        indptr: Array,
        indices: Array,
        values: Array,
    ) -> None: ...
