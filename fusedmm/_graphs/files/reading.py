"""read_graph: a file becomes a matrix and its nodes' labels."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import scipy.sparse

from fusedmm._core.threads import default_threads
from fusedmm._kernels._edges import last_edges_by_row

from . import dialect
from .access import as_text, errors_naming, read_content
from .matrix_files import is_matrix_file, read_matrix_file

_KONECT_HEADER = re.compile(r"(sym|asym|bip)\b(?:[ \t]+\w+){0,2}")
_SNAP_DIRECTED = re.compile(r"directed\b.*\b(?:graph|network)\b", re.IGNORECASE)


def read_graph(
    path: str | os.PathLike[str],
    *,
    directed: bool | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    columns: Sequence[str | int] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> tuple[scipy.sparse.csr_array, list[str]]:
    """Read an edge list, a Matrix Market file or a SciPy ``.npz`` file; any may be gzipped.

    The options after `directed` are for edge lists, and seldom needed: where a file is ambiguous,
    the error names the one that settles it. :doc:`files` has the rules.

    Parameters
    ----------
    path : str or path
        The file.
    directed : bool, optional
        An edge list is undirected unless this is True or a SNAP or KONECT header says otherwise.
        For a matrix, False fills in absent mirror entries.
    delimiter : str, optional
        The character between fields. ``" "`` stands for any run of spaces and tabs.
    header : bool, optional
        Whether the first line that is no comment names the columns.
    columns : sequence of str or int, optional
        The source, the target and, if wanted, the weight: by name, or by place from 0.
    decimal : {".", ","}, optional
        What a weight such as ``1,250`` has before its decimals.
    encoding : str
        That of the text.

    Returns
    -------
    A : csr_array, shape (n, n)
        ``u v`` is stored at row ``u``, column ``v``. An edge list gives float32; an edge that it
        repeats is stored once, with its last weight. A matrix is as SciPy reads it.
    nodes : list of str
        Each row's label. An edge list's nodes are numbered by first appearance, integer ids too.
        Matrix Market gives ``"1"``, ``"2"``, …, and ``.npz`` gives ``"0"``, ``"1"``, ….

    Examples
    --------
    >>> import pathlib, tempfile, fusedmm as fm
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "roads.csv")
    ...     _ = path.write_text("from,to,weight\\nNew York,007,2.5\\n")
    ...     A, nodes = fm.read_graph(path)
    >>> nodes, A.toarray().tolist()
    (['New York', '007'], [[0.0, 2.5], [2.5, 0.0]])
    """
    return read_file(
        path,
        is_graph=True,
        directed=directed,
        delimiter=delimiter,
        header=header,
        columns=columns,
        decimal=decimal,
        encoding=encoding,
    )


def read_file(
    path: str | os.PathLike[str],
    *,
    is_graph: bool,
    directed: bool | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    columns: Sequence[str | int] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> tuple[scipy.sparse.csr_array, list[str]]:
    """Unless `is_graph`, a matrix need not be square."""
    _check_options(directed, delimiter, header, columns, decimal)
    path = Path(path)
    with errors_naming(path):
        content = read_content(path)
        if not is_matrix_file(path, content):
            text = as_text(content, encoding)
            del content
            return _read_edge_list(text, directed, delimiter, header, columns, decimal)
        A = read_matrix_file(path, content)
        rows = A.shape[0]
        if A.shape[1] != rows and (is_graph or directed is False):
            raise ValueError(f"the matrix is {rows} x {A.shape[1]}; expected a square one")
        first = 0 if content.startswith(b"PK") else 1
        nodes = list(map(str, range(first, first + rows)))
        return _with_mirrors(A) if directed is False else A, nodes


def _check_options(
    directed: object, delimiter: object, header: object, columns: object, decimal: object
) -> None:
    for name, flag in (("directed", directed), ("header", header)):
        if flag is not None and not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}; expected True, False or None")
    if delimiter is not None and not isinstance(delimiter, str):
        raise TypeError(f"delimiter is {delimiter!r}; expected a character")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal is {decimal!r}; expected '.' or ','")
    if columns is not None:
        if not isinstance(columns, list | tuple) or not all(
            isinstance(c, str | int) for c in columns
        ):
            raise TypeError(f"columns is {columns!r}; expected a list of names or places")
        if len(columns) not in (2, 3):
            raise ValueError(f"columns is {columns!r}; expected source, target and perhaps weight")


def _read_edge_list(
    text: str,
    directed: bool | None,
    delimiter: str | None,
    header: bool | None,
    columns: Sequence[str | int] | None,
    decimal: str | None,
) -> tuple[scipy.sparse.csr_array, list[str]]:
    from .edge_lists import parse_edges  # here, so that `import fusedmm` needs no pandas

    comments, text = dialect.split_comments(text)
    konect = _KONECT_HEADER.fullmatch(comments[0]) if comments else None
    if directed is None and konect and konect[1] == "bip":
        raise ValueError(
            "its KONECT header says bipartite, so one id names a node on each side; "
            "set directed (--directed or --undirected) to take them as one node all the same"
        )
    if directed is None:
        directed = konect[1] == "asym" if konect else any(map(_SNAP_DIRECTED.match, comments))
    separator = (
        dialect.find_delimiter(text) if delimiter is None else dialect.checked_delimiter(delimiter)
    )
    text = dialect.without_trailing_comments(text, separator)
    if not dialect.sample(text, separator):
        raise ValueError("it has no edges")
    found = dialect.find_columns(text, comments, separator, header, columns, konect is not None)
    ends, weights, nodes = parse_edges(text, separator, found, decimal)
    if not nodes:
        raise ValueError("it has no edges")
    with ThreadPoolExecutor(default_threads()) as pool:
        arrays = last_edges_by_row(ends, weights, len(nodes), directed, pool)
    return scipy.sparse.csr_array(arrays, (len(nodes), len(nodes))), nodes


def _with_mirrors(A: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    entries = A.tocoo()
    rows, columns = entries.row.astype(np.int64), entries.col.astype(np.int64)
    absent = ~np.isin(columns * A.shape[0] + rows, rows * A.shape[0] + columns)
    places = (
        np.append(entries.row, entries.col[absent]),
        np.append(entries.col, entries.row[absent]),
    )
    return scipy.sparse.coo_array(
        (np.append(entries.data, entries.data[absent]), places), A.shape
    ).tocsr()
