from .._sparse import Sparse
from .._typing import Array

class Multiplication:
    def __init__(self, A: Sparse, B: Sparse, threads: int) -> None: ...
    @property
    def products(self) -> Array: ...
    @property
    def entries(self) -> Array: ...
    @property
    def b_is_sorted(self) -> bool: ...
    def prepare(self, cuts: Array, threads: int, dense_from: int, merged_up_to: int) -> None: ...
    def counts_quickly(self) -> bool: ...
    def count(self) -> None: ...
    def multiply(
        self,
        a_values: Array,
        B: Sparse,
        b_values: Array,
        mask: Sparse | None,
        exclude: Sparse | None,
        top_k: int,
        sorts_indices: bool,
        starts: Array,
        indices: Array,
        values: Array,
    ) -> None: ...
