from collections.abc import Callable

from ._types import Array, Csr, DType

class Multiplication:
    products: int
    row_products: Array
    row_entries: Array
    def __init__(
        self,
        A: Csr,
        B: Csr,
        mask: Csr | None,
        exclude: Csr | None,
        top_k: int,
        threshold: float | None,
        thread_limit: Callable[[], int],
    ) -> None: ...
    @property
    def room(self) -> int: ...
    def fewest_entries(self, lengths: Array) -> int: ...
    def prepare(self, dense_from: int, dtype: DType) -> None: ...
    def count(self) -> None: ...
    def saved_by_dots(self) -> int: ...
    def read(
        self, a_values: Array, B: Csr, b_values: Array, by_column: Csr | None, sorts_indices: bool
    ) -> None: ...
    def order_postings(self, ranked: Array) -> None: ...
    @property
    def is_ordered(self) -> bool: ...
    def prune(self, cutoff_share: float, has_first_round: bool, sample: int = 0) -> int: ...
    def multiply(
        self, indptr: Array, indices: Array, values: Array, report: Callable[[int], object] | None
    ) -> bool: ...
    def fill_buffers(self, room: int, report: Callable[[int], object] | None) -> bool: ...
    def copy_buffers(self, indptr: Array, indices: Array, values: Array) -> None: ...

class KnownProduct:
    indptr: Array
    def __init__(
        self,
        A: Csr,
        B: Csr,
        indptr: Array,
        indices: Array,
        products: Array,
        thread_limit: Callable[[], int],
    ) -> None: ...
    def multiply(
        self,
        A: Csr,
        a_values: Array,
        B: Csr,
        b_values: Array,
        indices: Array,
        values: Array,
        thread_limit: Callable[[], int],
    ) -> bool: ...
