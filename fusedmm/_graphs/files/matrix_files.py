"""Matrix Market and SciPy .npz files, through SciPy's readers."""

import codecs
import io
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from fusedmm._core import system
from fusedmm._core.conversion import as_sparse

_BYTES_PER_NODE = 100  # mostly its label, as a str
_BYTES_PER_ENTRY = 32
_COMMENTS = re.compile(rb"(?:\s*%.*)*")
_BANNER = re.compile(rb"(?:\xef\xbb\xbf)?\s*%+\s*MatrixMarket", re.IGNORECASE)


def is_matrix_file(path: Path, content: bytes) -> bool:
    named = path.name.lower().removesuffix(".gz").endswith((".npz", ".mtx"))
    return named or content.startswith(b"PK\3\4") or _BANNER.match(content) is not None


def read_matrix_file(path: Path, content: bytes) -> scipy.sparse.csr_array:
    is_npz = content.startswith(b"PK\3\4") or path.name.lower().endswith(".npz")
    try:
        matrix = scipy.sparse.load_npz(io.BytesIO(content)) if is_npz else _matrix_market(content)
        if not isinstance(matrix, np.ndarray):
            _check_memory(max(matrix.shape), matrix.nnz)
            as_sparse(matrix).check()  # SciPy's conversions trust the indices
        return scipy.sparse.csr_array(matrix)
    except (
        ValueError, TypeError, KeyError, OverflowError, EOFError, OSError, MemoryError,
        NotImplementedError, RuntimeError, zipfile.BadZipFile, zlib.error,
    ) as error:  # fmt: skip
        cause = error if not is_npz or content.startswith(b"PK") else "it is no .npz file"
        raise ValueError(f"cannot be read as a sparse matrix: {cause}") from error


def _check_memory(nodes: int, entries: int) -> None:
    needed, available = nodes * _BYTES_PER_NODE + entries * _BYTES_PER_ENTRY, system.memory_bytes()
    if needed > available:
        raise ValueError(
            f"it claims {nodes:,} nodes and {entries:,} entries, needing {needed / 1e9:,.0f} GB; "
            f"the memory is {available / 1e9:,.0f} GB"
        )


def _matrix_market(content: bytes) -> Any:
    lines = content.removeprefix(codecs.BOM_UTF8).strip().replace(b"\r\n", b"\n")
    lines = lines.replace(b"\r", b"\n") + b"\n"
    if b"\0" in lines:
        raise ValueError("it holds zero bytes; expected ASCII or UTF-8")
    comments = _COMMENTS.match(lines)
    comma = lines.find(b",", comments.end() if comments else 0)
    if comma >= 0:  # SciPy would read 1,5 as 1
        line = lines.count(b"\n", 0, comma) + 1
        raise ValueError(f"line {line} has a comma; expected spaces and decimal points")
    rows, columns, entries, form, _, symmetry = scipy.io.mminfo(io.BytesIO(lines))
    if form == "array":
        entries = rows * columns
    stored = entries if form != "array" or symmetry == "general" else (entries - rows) // 2
    if stored > (count := lines.count(b"\n")):
        raise ValueError(f"its header claims {stored:,} entries, but it has only {count:,} lines")
    if symmetry != "general" and rows != columns:
        raise ValueError(f"its header claims a {symmetry} matrix of {rows} x {columns}")
    _check_memory(max(rows, columns), entries)
    if form == "array" and entries == 0:  # SciPy's reader would divide by zero
        return np.empty((rows, columns))
    with warnings.catch_warnings():  # a sparse matrix or a sparse array: either will do
        warnings.filterwarnings("ignore", "The default value for `spmatrix`")
        return scipy.io.mmread(io.BytesIO(lines))
