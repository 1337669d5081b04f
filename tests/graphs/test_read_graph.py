"""read_graph on files as people have them."""

import gzip

import hypothesis
import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from graph_files import edges_of
from hypothesis import strategies as st

import fusedmm as fm
from fusedmm._io import sources

PLAIN = {("a", "b"): 1, ("b", "c"): 1}
WEIGHTED = {("a", "b"): 1.5, ("b", "c"): 2}
BANNER = "%%MatrixMarket matrix coordinate real general\n"
MATRIX_MARKET = BANNER + "% a note\n2 2 2\n1 2 0.5\n2 2 -1\n"


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("a b\nb c", PLAIN),
        ("  a   b  \n\tb\t c\n", PLAIN),
        ("a\tb\nb c\n", PLAIN),
        ("a\t\tb\nb\t\tc\n", PLAIN),
        ("a , b\nb,c \n", PLAIN),
        ("a;b;\n;;\nb;c;\n", PLAIN),
        ("\n\n# note, with; all\tsorts\n% more\na b\n\n  # one more\n \nb c # why\n#", PLAIN),
        ("\ufeffa,b\r\nb,c\r\n\r\n", PLAIN),
        ("a b\rb c\r", PLAIN),
        ("a b # the first\nb c\n", PLAIN),
        (gzip.compress(b"a b\nb c\n", mtime=0), PLAIN),
        ("a,b,,,\nb,c,", PLAIN),
        ('"a","b"\n"b",c\n', PLAIN),
        ("Source,Target\na,b\nb,c\n", PLAIN),
        ("to from\nb a\nc b\n", PLAIN),
        ("node1 node2\na b\nb c\n", PLAIN),
        ("source,target,year\na,b,1999\nb,c,2001\n", PLAIN),
        ("a b 1.5\nb c 2e0\n", WEIGHTED),
        ("a;b;1,5\nb;c;2\n", WEIGHTED),
        ("a,b,1.5\n,,\n\nb,c,2\n", WEIGHTED),
        ("person,friend,Weight\na,b,1.5\nb,c,2\n", WEIGHTED),
        (',Weight,Type,Target ID,source_id\n0,1.5,"x,\ny",b,a\n1,2,,c,b\n', WEIGHTED),
        ("# weight, source, target\n1.5,a,b\n2,b,c\n", WEIGHTED),
        ("% asym posweighted\na b 1.5 1200000000\nb c 2 1300000000\n", WEIGHTED),
        ("1 2\t5\n2 3\t6\n", {("1", "2"): 5, ("2", "3"): 6}),
        ("user,friend\n1,2\n2,3\n", {("1", "2"): 1, ("2", "3"): 1}),
        ("node1 node2\nnode2 x\n", {("node1", "node2"): 1, ("node2", "x"): 1}),
        ('"New York" "São Paulo" 3\n', {("New York", "São Paulo"): 3}),
        ("Ann Lee,Bob Ray\nBob Ray,Zoë\n", {("Ann Lee", "Bob Ray"): 1, ("Bob Ray", "Zoë"): 1}),
        ("Lee, Ann\tRay, Bob\n", {("Lee, Ann", "Ray, Bob"): 1}),
        ('"5"" disk",x\n', {('5" disk', "x"): 1}),
        ("C# #tag\nà\u00a0b 100%\n", {("C#", "#tag"): 1, ("à\u00a0b", "100%"): 1}),
    ],
    ids=repr,
)
def test_edge_lists(read, content, wanted):
    A, nodes = read(content, directed=True)
    assert edges_of(A, nodes) == wanted
    assert nodes == list(dict.fromkeys(node for edge in wanted for node in edge))
    assert A.dtype == np.float32


@pytest.mark.parametrize("longest", ["x", "12345678", "1" * 22, "é" * 16, "y" * 300])
@pytest.mark.parametrize("padding", [0, 500])
def test_ids_come_back_as_typed(read, longest, padding):
    ids = [
        "007",
        "7",
        "7.0",
        "+7",
        "1e3",
        "NA",
        "nan",
        "null",
        "True",
        "1000000",
        longest,
        longest + "0",
    ]
    A, nodes = read(
        "007 7\n" * padding + "".join(f"{node} 007\n" for node in ids), missing=(), merge_ids=False
    )
    assert nodes == ids
    assert A.nnz == 2 * len(ids) - 1


@pytest.mark.parametrize("quoted", [False, True])
def test_a_file_of_many_pieces(read, monkeypatch, quoted):
    monkeypatch.setattr(sources, "CHUNK_BYTES", 2000)
    rng = np.random.default_rng(0)
    lines = [(f"n{u}", f"n{v}", w) for u, v, w in rng.integers(700, size=(9000, 3))]
    lines[6000:6000] = [("a name that needs more bytes", "n1", 5)]
    lines[8000:8000] = [("é" * 40, "n2", 5), *((v, u, 0) for u, v, _ in lines[:99])]
    note = '"two' + "\n" * 40 + 'lines"' if quoted else ""
    A, nodes = read(
        "from;to;weight;note\n" + "".join(f"{u};{v};{w};{note}\n" for u, v, w in lines),
        duplicates="last",
    )
    assert edges_of(A, nodes) == {edge: w for u, v, w in lines for edge in ((u, v), (v, u))}
    assert nodes == list(dict.fromkeys(node for line in lines for node in line[:2]))


@pytest.mark.parametrize(
    ("header", "directed", "entries"),
    [
        ("", None, 2),
        ("", True, 1),
        ("# Directed graph (each unordered pair of nodes is saved once): x.txt\n", None, 1),
        ("# Undirected graph: x.txt\n# FromNodeId\tToNodeId\n", None, 2),
        ("# Directed graph: x.txt\n", False, 2),
        ("% asym unweighted\n% 1 2 2\n", None, 1),
        ("% sym unweighted\n", None, 2),
        ("% bip unweighted\n", True, 1),
    ],
)
def test_direction(read, header, directed, entries):
    A, _ = read(header + "5\t1000000000000\n", directed=directed)
    assert (A.shape, A.nnz, A[0, 1]) == ((2, 2), entries, 1)


@hypothesis.given(
    st.lists(
        st.tuples(*[st.sampled_from(["0", "01", "x", "ÿ", "a long name"])] * 2, st.integers(-2, 2)),
        min_size=1,
    ),
    st.sampled_from("\t,; "),
    st.booleans(),
)
@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
def test_an_edge_given_again_keeps_its_last_weight(read, lines, delimiter, directed):
    wanted = {}
    for u, v, w in lines:
        wanted |= dict.fromkeys([(u, v)] if directed else [(u, v), (v, u)], w)
    content = "".join(f'"{u}"{delimiter}"{v}"{delimiter}{w}\n' for u, v, w in lines)
    assert (
        edges_of(*read(content, directed=directed, duplicates="last", format="edgelist")) == wanted
    )


@pytest.mark.parametrize(
    ("content", "options", "wanted"),
    [
        ("a b 1,5\nb c 2,0\n", {"delimiter": " "}, WEIGHTED),
        ("a:b\nb:c\n", {"delimiter": ":"}, PLAIN),
        ("x y\n1 2\n", {"header": True}, {("1", "2"): 1}),
        ("a,b,1.5,9\nb,c,2,9\n", {"columns": (0, 1, 2)}, WEIGHTED),
        ("a b x\nb c y z\n", {"columns": [0, 1]}, PLAIN),
        ("k,p,q,r\n1.5,b,a,c\n2,c,b,b\n", {"columns": ["q", "p", "k"]}, WEIGHTED),
        ("a;b;1,500\nb;c;2\n", {"decimal": ","}, WEIGHTED),
        ("a;b;1,500\n", {"decimal": "."}, {("a", "b"): 1500}),
        ("é b\n".encode("cp1252"), {"encoding": "cp1252"}, {("é", "b"): 1}),
        ("é b\n".encode("utf-16"), {"encoding": "utf-16"}, {("é", "b"): 1}),
    ],
    ids=repr,
)
def test_an_option_settles_what_is_ambiguous(read, content, options, wanted):
    (option,) = options
    with pytest.raises(ValueError, match=f"--{option}|one field"):
        read(content)
    assert edges_of(*read(content, directed=True, **options)) == wanted


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no edges"),
        ("# nothing\n\n", "no edges"),
        ("source,target\n", "no edges"),
        ("source,target", "no edges"),
        ("to\n1\n2\n", "line 2 has one field"),
        ("from,to\n,1\n,2\n", "line 2 has one field"),
        ("target,weight\na,1\n", "no names that mark the two nodes"),
        ("# note\nlonely\na b\n", "line 2 has one field"),
        ("# note\n\na b\n% more\nc\n", "line 5 lacks a node"),
        ("source,target\r\na,b\r\n,c\r\n", "line 3 lacks a node"),
        ("a b\nb c 1\n", "line 2 has more than 2 fields"),
        ("a b\n" * 300_000 + "b c 1 2 3\n", "line 300001 has more than 2 fields"),
        ("a b 1\n\nb c x\n", "line 3 has the weight 'x'"),
        ("a b x\nb c 1\n", "line 1 has the weight 'x'"),
        ("a b 1\nb c\n", "line 2 has no weight"),
        ("a b 1\nb c nan\n", "line 2 has the weight 'nan'"),
        ("a b 1\nb c 1e39\n", "line 2 has the weight '1e39'"),
        ('a,b\n"c,d\ne,f\n', "line 2 has a quote"),
        ('a,b\nx,y\n"c,d\n"e",f\n', "line 3 has a quote"),
        ('source,target,note\na,b,"two\nlines"\nc,,\n', "line 4 lacks a node"),
        (b"a b\nb \xe9\n", "line 2 is not utf-8"),
        (b"a b\n\0", "line 2 holds a zero byte"),
        (gzip.compress(b"a b\n" * 99, mtime=0)[:-9], "gzip file is damaged"),
        ("(0, 1)\n(1, 2)\n", "line 1 has its fields in brackets"),
        ('{"nodes": [1, 2]}', "it is JSON"),
        ("digraph G {\na -> b\n}\n", "it is Graphviz"),
        ("a b {'weight': 2}\nb c {'weight': <object>}\n", "line 2 ends in"),
        ("a b {'weight': __import__('os').abort()}\n", "line 1 has the weight"),
        ("9 9\n1 2 5\n2 3 5\n", "line 1 has 2 fields, unlike the others"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_line_is_named(read, content, message):
    with pytest.raises(ValueError, match=rf"graph\.txt: .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.mtx", MATRIX_MARKET),
        ("no extension", MATRIX_MARKET),
        ("WINDOWS.MTX", MATRIX_MARKET.replace("\n", "\r\n")),
        ("mac.mtx", MATRIX_MARKET.replace("\n", "\r")),
        ("unended.mtx", MATRIX_MARKET[:-1] + " "),
        ("marked.mtx", MATRIX_MARKET.encode("utf-8-sig")),
        ("latin.mtx", MATRIX_MARKET.replace("note", "é").encode("cp1252")),
        ("packed.mtx.gz", gzip.compress(MATRIX_MARKET.encode(), mtime=0)),
        ("fortran.mtx", MATRIX_MARKET.replace("0.5", "5.0D-01").replace("-1", "-0.1+1")),
        ("noted.mtx", MATRIX_MARKET + "% the end\n"),
        ("dense.mtx", BANNER.replace("coordinate", "array") + "2 2\n0\n0\n.5\n-1\n"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_matrix_market(read, name, content):
    assert edges_of(*read(content, name)) == {("1", "2"): 0.5, ("2", "2"): -1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BANNER + "5 5 99999999999\n1 1 1\n", "claims 99,999,999,999 entries, but it has only 3"),
        (BANNER + "9999999999999 9999999999999 1\n1 1 1\n", "the memory is"),
        (
            BANNER.replace("coordinate", "array") + "99999 99999\n1\n",
            "claims 9,999,800,001 entries",
        ),
        (BANNER + "200000000 200000000 1\n1 1 1\n", "line 2, it claims 200,000,000 nodes"),
        (BANNER + "2 2 1\n1 1 1.5x\n", "line 3 has '1.5x'"),
        (BANNER + "2 2 1\n1 1 1.5.2\n", "line 3 has '1.5.2'"),
        (BANNER.replace("real", "integer") + "2 2 1\n1 1 1.5\n", "line 3 has '1.5'"),
        (BANNER + "% a\n2 2 2\n1 1 1\n", "Line 4: Truncated"),
        (BANNER + "% a\n2 x 2\n1 1 1\n", "line 3"),
        (BANNER + "% a\n2 2\n1 1 1\n", "Line 3"),
        ("\n\n" + BANNER + "2 2 2\n1 1 1\n\n1 3 1\n", "Line 7"),
        (BANNER.replace("general", "round") + "2 2 1\n1 1 1\n", "Line 1"),
        (BANNER + "2 2 1\n3 1 1\n", "Line 3"),
        (BANNER.replace("real", "pattern") + "2 2 1\n1 1 1\n1 2\n", "Too many lines"),
        (BANNER + "2 2 1\n1 1 1,5\n", "line 3"),
        ("1 2\n", "banner"),
    ],
)
def test_bad_matrix_market(read, content, message):
    with pytest.raises(ValueError, match=rf"graph\.mtx: .*{message}"):
        read(content, "graph.mtx")


@pytest.mark.parametrize(("weight", "wanted"), [("1.250", 1250), ("1.000.250,5", 1000250.5)])
def test_points_mark_thousands_where_commas_mark_decimals(read, weight, wanted):
    assert read(f"a;b;{weight}\n", decimal=",")[0][0, 1] == wanted


def test_npz_and_absent_mirrors(tmp_path):
    A = sp.coo_matrix(([2, 0, 5, 7], ([0, 1, 0, 2], [1, 0, 2, 2])), dtype=np.int16)
    sp.save_npz(tmp_path / "a.npz", A)
    stored = {("0", "1"): 2, ("1", "0"): 0, ("0", "2"): 5, ("2", "2"): 7}
    assert edges_of(*fm.read_graph(str(tmp_path / "a.npz"))) == stored
    mirrored, nodes = fm.read_graph(tmp_path / "a.npz", directed=False)
    assert (edges_of(mirrored, nodes), mirrored.dtype) == (stored | {("2", "0"): 5}, np.int16)


@pytest.mark.filterwarnings("ignore:The default value for `spmatrix`")
def test_published_files(real_graphs):
    files = real_graphs / "files"
    for path in set(files.glob("*.mtx")) - {files / "lp_afiro.mtx"}:
        wanted = sp.csr_array(scipy.io.mmread(path))
        A, nodes = fm.read_graph(path)
        assert ((wanted != A).nnz, A.dtype, nodes[0]) == (0, wanted.dtype, "1")
    A, nodes = fm.read_graph(files / "alphabet.edgelist")
    assert (nodes, A.nnz, A[0, 1]) == (list("abcde"), 8, 3)
    A, _ = fm.read_graph(files / "foodweb-baydry.konect")
    assert (A.shape, A.nnz, A[0, 1]) == ((128, 128), 2137, np.float32(1.261404))
    A, _ = fm.read_graph(files / "p2p-Gnutella08.edgelist", directed=True)
    assert (A.shape, A.nnz) == ((6301, 6301), 20777)
