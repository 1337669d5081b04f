"""read_graph: a file, a DataFrame or a NetworkX graph becomes a matrix and its nodes' labels."""

import os
import sys
import warnings
from collections.abc import Collection, Sequence
from typing import IO, Any

from fusedmm._core.forks import between_forks

from .edges import Graph, as_graph, with_sides
from .matrices import Matrix, matrix_graph
from .options import Account, GraphFileWarning, Options
from .sources import name_of, opened
from .spellings import tidied


def read_graph(
    path: str | os.PathLike[str] | IO[Any] | Any,
    *,
    directed: bool | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    columns: Sequence[str | int] | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8",
    format: str | None = None,
    member: str | None = None,
    bipartite: bool | None = None,
    duplicates: str | None = None,
    comments: str | None = None,
    missing: Collection[str] | None = None,
    merge_ids: bool | None = None,
) -> Graph:
    """Read a graph from a file in any ordinary format, a DataFrame or a NetworkX graph.

    The options are seldom needed. Where a file is ambiguous, an error or a `GraphFileWarning` names
    the one that settles it. :doc:`files` has the formats and the rules.

    Parameters
    ----------
    path : str, path, open file, pandas.DataFrame or networkx.Graph
        ``"-"`` is standard input. A file may be compressed, or be an archive that holds the graph.
        A DataFrame has an edge in each row.
    directed : bool, optional
        A list of edges is undirected unless this is True, the file says otherwise, or an edge
        and its mirror differ in weight. False fills in absent mirror entries in any format.
    delimiter : str, optional
        The character between fields. ``" "`` stands for any run of spaces and tabs.
    header : bool, optional
        Whether the first line that is no comment is to be skipped, and names the columns.
    columns : sequence of str or int, optional
        The source, the target and, if wanted, the weight: by name, or by place from 0. Where edges
        have attributes, ``(0, 1, "capacity")`` takes that one as the weight.
    decimal : {".", ","}, optional
        What a weight such as ``1,250`` has before its decimals.
    encoding : str
        That of the text.
    format : str, optional
        ``"edgelist"``, ``"table"``, ``"adjlist"``, ``"mtx"``, ``"npz"``, ``"mat"``, ``"graphml"``,
        ``"gexf"``, ``"gml"``, ``"pajek"``, ``"metis"``, ``"dimacs"``, ``"sif"``, ``"lgl"``,
        ``"parquet"`` or ``"excel"``. By default, the file's first bytes or its ending tell.
    member : str, optional
        The file in an archive, the sheet in a workbook, the variable in a MATLAB file, or the
        network in a Pajek project.
    bipartite : bool, optional
        True keeps the two columns' ids apart, or a matrix's rows and columns. The sources or rows
        then come first. By default this is done for a rectangular matrix, KONECT's ``bip``, and
        columns that are named as two kinds of thing, such as ``userId`` and ``movieId``.
    duplicates : {"last", "sum", "max"}, optional
        The weight of an edge that is given again. By default the weights of the lines that repeat a
        source and a target add up, a line and its mirror of equal weight are one edge, and an edge
        with no weight stays 1.
    comments : str, optional
        The characters that open a comment line; ``""`` for none. By default, ``#`` and ``%`` do,
        except on lines that have an edge's fields.
    missing : list of str, optional
        Ids that mark a missing value, whose edges are left out. By default ``NA`` and the like are
        nodes, with a warning.
    merge_ids : bool, optional
        Whether ids such as ``1`` and ``1.0``, or names that differ only in unseen characters, are
        one node. By default they are two, with a warning, unless every id is a whole number.

    Returns
    -------
    A : csr_array, shape (n, n)
        ``u v`` is stored at row ``u``, column ``v``. Edges give float32, and a matrix is as SciPy
        reads it.
    nodes : list
        Each row's label: a str from a file, and otherwise the caller's own object. An edge list's
        nodes are numbered by first appearance, integer ids too. Matrix Market gives ``"1"``,
        ``"2"``, …, and ``.npz`` gives ``"0"``, ``"1"``, ….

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
    options = Options(
        directed=directed,
        delimiter=delimiter,
        header=header,
        columns=columns,
        decimal=decimal,
        encoding=encoding,
        format=format,
        member=member,
        bipartite=bipartite,
        comments=comments,
        duplicates=duplicates,
        missing=missing,
        merge_ids=merge_ids,
    )
    account = Account()
    graph = read(path, options, account)
    for doubt in account.doubts:
        name = "" if _is_object(path) else f"{name_of(path)}: "
        warnings.warn(name + doubt, GraphFileWarning, stacklevel=2)
    return graph


def read(source: Any, options: Options, account: Account, is_graph: bool = True) -> Graph:
    """Read a graph from any source, and record in `account` how.

    Unless `is_graph`, a matrix need not be square.
    """
    with between_forks():
        from . import formats, frames  # here, so that `import fusedmm` needs no pandas

    if _is_object(source):
        if hasattr(source, "iloc"):
            edges = frames.frame_edges(source, options, account)
            edges = frames.with_tidy_objects(edges, options, account)
        else:
            edges = frames.networkx_edges(source, options, account)
        return as_graph(with_sides(edges, True, options, account), options, account)
    with opened(source, options.member, account) as content:
        parsed = formats.read_content(content, options, account)
        if isinstance(parsed, Matrix):
            return matrix_graph(parsed, is_graph, options, account)
        edges = with_sides(tidied(parsed, options, account), False, options, account)
        return as_graph(edges, options, account)


def _is_object(source: object) -> bool:
    kinds = ("networkx", "Graph"), ("pandas", "DataFrame")
    return any(isinstance(source, getattr(sys.modules.get(m), name, ())) for m, name in kinds)
