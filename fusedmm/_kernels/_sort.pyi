from .._typing import Array

def group_by_row(
    rows: Array, columns: Array, indptr: Array, indices: Array, edge_ids: Array
) -> bool: ...
