"""Formats other than edge lists, archives, open files and objects; and the limits."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from graph_files import arcs, both_ways, edges_of

import fusedmm as fm
from fusedmm._io import collecting, sources, text
from fusedmm._io.labels import read_classes

TEXT, WANTED = b"a b 2\nb c 3\n", both_ways("a b 2, b c 3")
BANNER = b"%%MatrixMarket matrix coordinate real general\n"
MATRIX_MARKET = BANNER + b"2 2 1\n1 2 5\n"


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(members, packing="gz"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=f"w:{packing}") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


PACKED = {
    "g.bz2": bz2.compress(TEXT),
    "g.txt.xz": lzma.compress(TEXT),
    "g.zip": zipped({"README.txt": b"hello", "g.txt": TEXT, "__MACOSX/._g.txt": b"\0"}),
    "inner.zip": zipped({"raw/edge.csv.gz": gzip.compress(TEXT), "raw/nodes.csv": b"a\n"}),
    "konect.tar.bz2": tarred(
        {"g/README.g": b"", "g/meta.g": b"", "g/out.g": b"% sym\n" + TEXT}, "bz2"
    ),
    "g.tar": tarred({"g": TEXT}, ""),
}


@pytest.mark.parametrize("name", PACKED)
def test_packed_files(read, name):
    assert edges_of(*read(PACKED[name], name)) == WANTED
    assert edges_of(*fm.read_graph(io.BytesIO(PACKED[name]))) == WANTED


@pytest.mark.parametrize("name", PACKED)
def test_a_truncated_packed_file_is_named(read, name):
    with pytest.raises(ValueError, match=f"{name}: the .* file is damaged"):
        read(PACKED[name][: 515 if name == "g.tar" else -12], name)


def test_the_graph_among_an_archives_members(read):
    collection = {
        "g/g_b.mtx": BANNER + b"2 1 1\n1 1 1\n",
        "g/g.mtx": MATRIX_MARKET,
        "g/g_name.txt": b"x",
    }
    assert edges_of(*read(tarred(collection), "g.tar.gz")) == arcs("1 2 5")
    two = zipped({"d/one.txt": b"x y\n", "d/two.txt": TEXT})
    with pytest.raises(
        ValueError, match=r"several graphs; set member .*'d/one\.txt', 'd/two\.txt'"
    ):
        read(two, "g.zip")
    assert edges_of(*read(two, "g.zip", member="two.txt")) == WANTED


def test_open_files_stay_open(tmp_path):
    (tmp_path / "g.txt").write_bytes("é b\n".encode("cp1252"))
    with open(tmp_path / "g.txt", encoding="cp1252") as file:
        assert (fm.read_graph(file)[1], file.closed) == (["é", "b"], False)
    assert edges_of(*fm.read_graph(io.StringIO(MATRIX_MARKET.decode()))) == arcs("1 2 5")
    with pytest.raises(TypeError, match="path is of type int"):
        fm.read_graph(0)


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("kind", ["graphml", "gexf", "gml", "pajek"])
@pytest.mark.parametrize("has_ending", [False, True])
def test_what_networkx_writes(tmp_path, kind, directed, has_ending):
    nx = pytest.importorskip("networkx")
    graph = nx.DiGraph() if directed else nx.Graph()
    graph.add_node("all alone")
    graph.add_weighted_edges_from([("a", "b", 2.0), ("b", "c", 3.0)])
    path = tmp_path / (f"g.{kind}".replace("pajek", "net") if has_ending else "g")
    getattr(nx, f"write_{kind}")(graph, path)
    for A, nodes in (fm.read_graph(path), fm.read_graph(path, format=kind), fm.read_graph(graph)):
        assert nodes == list(graph)
        assert edges_of(A, nodes) == (arcs("a b 2, b c 3") if directed else WANTED)
    path.write_bytes(path.read_bytes().replace(b"2.0", b"2.x"))
    with pytest.raises(ValueError, match=path.name):
        fm.read_graph(path)


@pytest.mark.parametrize(
    ("name", "content", "wanted", "count"),
    [
        ("g.adjlist", "# note\na b c\nb c\n\nd\n", both_ways("a b, a c, b c"), 4),
        (
            "g.gml",
            "graph [ node [ id 1 ] node [ id 2 ]"
            + " edge [ source 1 target 2 value 4 ]" * 2
            + " ]",
            both_ways("1 2 8"),
            2,
        ),
        ("g.graph", "% note\n4 2\n2\n1 4\n\n2\n", both_ways("1 2, 2 4"), 4),
        ("g.adjlist", "1,2,3\n2,3\n3\n", both_ways("1 2, 1 3, 2 3"), 3),
        ("g.graph", "3 3\n2 3\n1 3\n1 2\n", both_ways("1 2, 1 3, 2 3"), 3),
        ("g.metis", "2 1 011 2\n7 7 2 5\n7 7 1 5\n", both_ways("1 2 5"), 2),
        ("g.graph", "1 2\n2 3\n", both_ways("1 2, 2 3"), 3),
        ("g.gr", "c roads\np sp 3 2\na 1 2 7\nc more\na 2 1 8\n", arcs("1 2 7, 2 1 8"), 3),
        ("g.txt", "p edge 3 2\ne 1 2\ne 2 3\n", both_ways("1 2, 2 3"), 3),
        ("g.gr", "p tw 2 1\n1 2\n", both_ways("1 2"), 2),
        ("g.sif", "a pp b c\nd\n", both_ways("a b, a c"), 4),
        ("g.sif", "a\tbinds to\tb\n", both_ways("a b"), 2),
        (
            "g.net",
            '*Vertices 3\n1 "a"\n2 b 0.1 0.2\n*Arcs\n1 2 4\n*Edges\n2 3\n',
            arcs("a b 4, b 3, 3 b"),
            3,
        ),
        ("g.net", '*vertices 3\n1 "a"\n2 "a"\n*Edgeslist\n1 2 3\n', both_ways("1 2, 1 3"), 3),
        ("g.net", "*Vertices 2\n*Matrix\n0 3\n0 0\n", arcs("1 2 3"), 2),
        ("g.net", "*Vertices 3 1\n*Matrix\n2 5\n", both_ways("1 2 2, 1 3 5"), 3),
        ("g.net", "Our club\n*Vertices 2\n*Edges\n1 2\n1 2\n", both_ways("1 2"), 2),
        ("g.net", "*Network x\n*Description\nof us\n*Vertices 2\n*Arcs\n1 2\n", arcs("1 2"), 2),
        ("g.net", '*Vertices 2\n*Arcs :1 "likes"\n1: 1 2 4\n', arcs("1 2 4"), 2),
        (
            "g.paj",
            "*Network a\n*Vertices 2\n*Edges\n1 2\n\n*Partition a.clu\n*Vertices 2\n1\n2\n",
            both_ways("1 2"),
            2,
        ),
        ("g.lgl", "# a\nb 2\nc 3\n# b\nc 1\n# d\n", both_ways("a b 2, a c 3, b c"), 4),
        (
            "g.gml",
            'Creator "igraph"\nVersion 1\ngraph [ node [ id 0 name "a" ] node [ id 1 name "b" ] '
            "edge [ source 0 target 1 ] ]",
            both_ways("a b"),
            2,
        ),
        (
            "g.graphml",
            '<graphml><key id="v" for="node" attr.name="name" attr.type="string"/>'
            '<key id="x" for="edge" attr.name="tags" attr.type="vector_float"/>'
            '<graph edgedefault="undirected">'
            '<edge source="n1" target="n0"><data key="x">1, 2</data>'
            '</edge><edge source="n1" target="n2" directed="true"/>'
            + "".join(f'<node id="n{k}"><data key="v">{"abc"[k]}</data></node>' for k in range(3))
            + "</graph></graphml>",
            arcs("a b, b a, b c"),
            3,
        ),
        (
            "g.gexf",
            '<gexf xmlns="http://www.gexf.net/1.3"><graph defaultedgetype="directed">'
            '<attributes class="edge"><attribute id="0" title="at" type="listfloat"/></attributes>'
            '<nodes><node id="0" label="a"/><node id="1" label="b"/><node id="2" label="c"/>'
            '</nodes><edges><edge source="0" target="1" weight="2"><attvalues>'
            '<attvalue for="0" value="[1, 2]"/></attvalues></edge>'
            '<edge source="1" target="2" type="undirected"/></edges></graph></gexf>',
            arcs("a b 2, b c, c b"),
            3,
        ),
        ("g.net", "a b\n", both_ways("a b"), 2),
        ("g.mat", "a b\n", both_ways("a b"), 2),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_formats_of_lines(read, name, content, wanted, count, line_end):
    if name.endswith(".gml"):
        pytest.importorskip("networkx")
    A, nodes = read(content.replace("\n", line_end), name)
    assert (edges_of(A, nodes), len(nodes)) == (wanted, count)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("g.metis", "3 2\n2\n1 9\n2\n", "line 3 is not METIS: it joins 2 and 9"),
        ("g.metis", "3 2\n2\n1 3\n", "some at one end only"),
        ("g.metis", "200000000 0\n", "claims 200,000,000 nodes"),
        ("g.gr", "p sp 3 5\na 1 2 7\n", "claims 5 edges, but it has 1"),
        ("g.gr", "p sp 3 1\na 1\n", "line 2 is not DIMACS"),
        ("g.dl", "DL n=2\nformat = edgelist1\ndata:\n1 2\n", "UCINET's DL"),
        ("g.txt", "dl\nn = 2\ndata:\n0 1\n1 0\n", "UCINET's DL"),
        ("g.lgl", "a b\n", "line 1 is not LGL"),
        ("g.graphml", "<graphml><graph><edge source='a'/></graph></graphml>", "no target"),
        ("g.gexf", "<gexf><graph>", "cannot be read as GEXF"),
        ("g.sif", "a b\n", "line 1 is not SIF"),
        ("g.net", "*Vertices 2\n*Arcs\n1 2 nan1\n", "line 3 is not Pajek"),
    ],
)
def test_a_bad_line_of_another_format_is_named(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


@pytest.mark.parametrize(("name", "module"), [("g.gml", "networkx"), ("g.parquet", "pyarrow")])
def test_a_missing_library_names_the_extra(read, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=r"fusedmm\[formats\]"):
        read("x", name)


def test_a_frame_keeps_the_callers_objects():
    frame = pd.DataFrame({"weight": [2, 3], "to": [(0, 1), 7], "from": [7, "7"]})
    A, nodes = fm.read_graph(frame, directed=True, merge_ids=False)
    with pytest.warns(fm.GraphFileWarning, match="merge_ids"):
        fm.read_graph(frame)
    assert fm.read_graph(pd.DataFrame([[1, "NA"], [1, 2]]), missing=["NA"])[1] == [1, 2]
    assert (nodes, edges_of(A, nodes)) == ([7, (0, 1), "7"], {(7, (0, 1)): 2, ("7", 7): 3})
    assert fm.read_graph(pd.DataFrame([[1, 1, 0.5]]), bipartite=True)[1] == [1, 1]
    assert fm.read_graph(pd.DataFrame({"source": [], "target": []}))[0].shape == (0, 0)
    with pytest.raises(ValueError, match="row 1 lacks a node"):
        fm.read_graph(pd.DataFrame([["a", "b"], ["c", None]]))
    with pytest.raises(ValueError, match="row 0 has no weight"):
        fm.read_graph(frame.assign(weight=[None, 1]))


def test_parquet_and_excel(tmp_path):
    pytest.importorskip("pyarrow")
    pytest.importorskip("openpyxl")
    frame = pd.DataFrame({"source": [1.0, 2.0], "target": [2, 3], "weight": [2.5, 3]})
    frame.to_parquet(tmp_path / "g.parquet")
    with pd.ExcelWriter(tmp_path / "g.xlsx") as book:
        frame[["weight"]].to_excel(book, sheet_name="Nodes")
        frame.to_excel(book, sheet_name="Edges", startrow=2, startcol=1)
    for name in ("g.parquet", "g.xlsx"):
        assert edges_of(*fm.read_graph(tmp_path / name)) == both_ways("1 2 2.5, 2 3 3")


def test_matlab_files(tmp_path):
    A, path = sp.csc_array([[0, 5.0], [0, 0]]), tmp_path / "g.mat"
    for variables in ({"Problem": {"A": A, "Zeros": A}}, {"network": A, "group": sp.eye(2, 3)}):
        scipy.io.savemat(path, variables)
        assert edges_of(*fm.read_graph(path)) == arcs("1 2 5")
    scipy.io.savemat(path, {"edges": np.ones((5, 2))})
    with pytest.raises(ValueError, match="could list edges"):
        fm.read_graph(path)


def test_a_matrix_too_large_to_check_in_memory(read, monkeypatch):
    monkeypatch.setattr(sources, "FREE_BYTES", 100)
    content = BANNER + b"9999 9999 9999\n" + b"".join(b"%d 1 0.5\n" % k for k in range(1, 10000))
    monkeypatch.setattr(sources, "CHUNK_BYTES", 1000)
    assert read(content)[0].sum() == 4999.5
    with pytest.raises(ValueError, match="Line 10001"):
        read(content.replace(b"9999 1 ", b"9999 0 "))


def test_a_rectangular_matrix_is_bipartite(read):
    content = BANNER + b"1 2 1\n1 2 5\n"
    A, nodes = read(content)
    assert (nodes, edges_of(A, nodes)) == (
        ["row:1", "column:1", "column:2"],
        both_ways("row:1 column:2 5"),
    )
    assert read(MATRIX_MARKET, bipartite=True, directed=True)[0].nonzero() == ([0], [3])
    with pytest.raises(ValueError, match="1 x 2; expected a square one"):
        read(content, bipartite=False)


def test_a_matrix_that_repeats_an_entry(read):
    content = BANNER + b"2 2 3\n1 2 5\n2 1 1\n1 2 2\n"
    assert read(content)[0][0, 1] == 7
    assert [read(content, duplicates=how)[0][0, 1] for how in ("last", "sum", "max")] == [2, 7, 5]


@pytest.mark.parametrize(
    "pack",
    [gzip.compress, lambda content: zipped({"g": content}), lambda content: tarred({"g": content})],
)
def test_a_file_that_unpacks_beyond_the_limit_is_refused_unparsed(read, monkeypatch, pack):
    monkeypatch.setattr(sources, "FREE_BYTES", 2**20)
    monkeypatch.setattr(collecting, "Numbering", None)
    with pytest.raises(ValueError, match="over 250 times its size"):
        read(pack(b"a b\n" * 2**21))


def test_a_line_beyond_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(text, "MOST_LINE_CHARACTERS", 2**20)
    with pytest.raises(ValueError, match="line 2 is over the limit"):
        read(b"a b\n" + b"x" * 2**23)


def test_memory_follows_the_graph_and_not_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_BYTES", 2**16)
    monkeypatch.setattr(collecting, "_FIRST_LOOK", 2**14)

    (path := tmp_path / "g.txt").write_bytes(TEXT * 2**20)
    fm.read_graph(io.BytesIO(TEXT))  # for its imports
    tracemalloc.start()
    A, nodes = fm.read_graph(path, duplicates="max")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (edges_of(A, nodes), peak < path.stat().st_size / 2) == (WANTED, True)


def test_an_adjacency_list_of_tuples(read):
    A, nodes = read("# a grid, 2 by 1\n(0, 0) (1, 0)\n(1, 0)\n", "g.adjlist")
    assert (nodes, A.nnz) == (["(0, 0)", "(1, 0)"], 2)


def test_a_project_of_several_networks_and_a_partition_as_labels(read, tmp_path):
    project = "".join(
        f'*Network {name}\n*Vertices 2\n1 "x"\n2 "y"\n*Edges\n1 2 {weight}\n'
        for name, weight in (("one", 1), ("two", 2))
    )
    with pytest.raises(ValueError, match=r"several graphs; set member .*'one', 'two'"):
        read(project, "g.paj")
    A, nodes = read(project, "g.paj", member="two")
    assert edges_of(A, nodes) == both_ways("x y 2")
    (tmp_path / "g.clu").write_text("% groups\n*Vertices 2\n7\n3\n")
    assert read_classes(tmp_path / "g.clu", nodes, "utf-8").joined(2) == ["7", "3"]
