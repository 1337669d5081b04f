from collections.abc import Callable

from fusedmm._core.aliases import Array
from fusedmm._core.sparse import Sparse

class Multiplication:
    def __init__(
        self,
        A: Sparse,
        B: Sparse,
        mask: Sparse | None,
        exclude: Sparse | None,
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
        B: Sparse,
        b_values: Array,
        sorts_indices: bool,
        indptr: Array,
        indices: Array,
        values: Array,
    ) -> None: ...
