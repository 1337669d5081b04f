"""fusedmm embed and fusedmm layout."""

import csv
import gzip
import io
import os
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import fusedmm as fm
from fusedmm import _cli
from fusedmm._io import vector_files
from fusedmm._io.labels import read_classes

ODD = ["007", "NA", "=1+1", "-5", 'a "b", c', "Zoë", "<b>&$x^$", "_x"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    """Two cliques of ten in graph.txt, with labels.txt; and a ring of odd names in odd.csv."""
    monkeypatch.chdir(tmp_path)
    pairs = [(i, j) for i in range(20) for j in range(i) if i // 10 == j // 10]
    Path("graph.txt").write_text("".join(f"n{i} n{j}\n" for i, j in pairs))
    Path("labels.txt").write_text("".join(f"n{i} {'ab'[i // 10]}\n" for i in range(20)))
    with open("odd.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(zip(ODD, ODD[1:] + ODD[:1], strict=True))


def command(line):
    try:
        return _cli.main(line.split())
    except SystemExit as stop:
        return stop.code


def read_csv(name):
    with open(name, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_every_format_holds_the_same_vectors(capsys):
    for name in ("z.emb", "z.csv", "z.npz"):
        assert command(f"embed odd.csv -o {name} --dim 3 --epochs 9 --seed 4 --walk-length 2") == 0
    spaces, formulas = capsys.readouterr().err.splitlines()  # and no bar without a terminal
    assert "gets _ for each space" in spaces
    assert "has ' before 1 label(s), such as '=1+1'" in formulas
    Z = fm.embed(fm.read_graph("odd.csv")[0], 3, epochs=9, rng=4, walk_length=2)

    with np.load("z.npz") as stored:
        assert (stored["nodes"].tolist(), stored["version"]) == (ODD, 1)
        np.testing.assert_array_equal(stored["embedding"], Z)
    size, *lines = (line.split(" ") for line in Path("z.emb").read_text("utf-8").splitlines())
    assert (size, [line[0] for line in lines]) == (["8", "3"], [n.replace(" ", "_") for n in ODD])
    header, *rows = read_csv("z.csv")
    assert header == ["node", "z0", "z1", "z2"]
    assert [row[0] for row in rows] == [n.replace("=", "'=") for n in ODD]
    for table in (lines, rows):
        np.testing.assert_array_equal(np.float32([row[1:] for row in table]), Z)


def test_labels_are_scored(capsys):
    pytest.importorskip("sklearn")
    assert command("embed graph.txt -o z.npz --labels labels.txt") == 0
    assert "micro-F1 1.000, macro-F1 1.000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("1 x\n2 y\n", ["x", "y", ""]),
        ("\ufeffnode;class\r\n2;y y\r\n1;x\r\n9;z\r\n", ["x", "y y", ""]),
        ("class,id\nx,1\ny,3\n", ["x", "", "y"]),
        ("id,age,group\n1,30,x\n3,40,y\n", ["x", "", "y"]),
        ("# several\n1 x y\n3 y\n3 x\n", ["x;y", "", "y;x"]),
        ("1.0 x\n2\u200b y\n", ["x", "y", ""]),
        ("Id,Label,club\n1,a,x\n2,b,x\n3,c,y\n", ["x", "x", "y"]),
        ("id,community_size,community\n1,9,x\n2,9,x\n", ["x", "x", ""]),
        ('"node" "club"\n"3" 1 "p"\n"1" 2 "p"\n"2" 3 "q"\n', ["p", "p", "q"]),
        ("label\nData Mining\nRobots\nData Mining\n", ["Data Mining", "Robots", "Data Mining"]),
        ("x\ny\nx\n", ["x", "y", "x"]),
        ("class\nx\ny\nx\n", ["x", "y", "x"]),
        ("species\nx\n\ny\n", ["x", "", "y"]),
        ("Id,Label,modularity_class\n1,Ann,0\n2,Bob,4\n3,Cy,0\n", ["0", "4", "0"]),
        ("Id,Label,modularity_class\n7,1,0\n8,2,4\n9,3,0\n", ["0", "4", "0"]),
        ('"","node","class"\n"1",3,"x"\n"2",1,"y"\n"3",2,NA\n', ["y", "", "x"]),
        ('"person" "club"\n"1" 3 "x"\n"2" 1 "y"\n"3" 2 "z"\n', ["y", "z", "x"]),
        (",V1,V2\n1,3,x\n2,1,y\n3,2,z\n", ["y", "z", "x"]),
        (",0\n0,x\n1,y\n2,z\n", ["x", "y", "z"]),
        ("sep=;\nMy clubs;\nid;club\n1;x\n2;y\n", ["x", "y", ""]),
        ("id,x,y\n1,1,1\n3,0,1\n", ["x;y", "", "y"]),
        (np.array([9, 5, -1, 7]), ["5", "", "7"]),
        (np.array([[1, 1], [0, 0], [0, 1]], bool), ["0;1", "", "1"]),
    ],
    ids=repr,
)
def test_label_files(content, wanted):
    path = Path("labels.npy" if isinstance(content, np.ndarray) else "labels.txt")
    np.save(path, content) if path.suffix == ".npy" else path.write_bytes(content.encode())
    assert read_classes(path, ["3", "1", "2"], "utf-8").joined(3) == wanted[2:] + wanted[:2]


def test_a_header_does_not_shift_classes_that_count_from_0():
    for header in ("club", "0"):
        Path("labels.txt").write_text(f"{header}\n5\n6\n0\n")
        assert read_classes("labels.txt", ["0", "1", "2"], "utf-8").joined(3) == ["5", "6", "0"]


def test_an_option_names_the_column_of_classes(capsys):
    Path("labels.txt").write_text("person,age,town\nn1,30,x\nn2,40,y\n")
    assert command("layout graph.txt -o z.csv --labels labels.txt") == 1
    assert "--label-column" in capsys.readouterr().err
    assert command("layout graph.txt -o z.csv --labels labels.txt --label-column town") == 0
    assert [row[1] for row in read_csv("z.csv")[1:4]] == ["x", "", "y"]


def test_the_command_says_how_it_read_the_file(capsys):
    Path("odd.txt").write_text("# note\nfrom;to;weight\na;b;1\na;b;2\nb;NA;2\n")
    assert command("embed odd.txt -o z.npz --model spectral") == 0
    out, err = capsys.readouterr()
    assert out.splitlines()[0] == (
        "read odd.txt: text; fields between semicolons; a header on line 2; nodes in columns "
        "'from' and 'to', weights in 'weight'; 1 comment skipped; undirected; "
        "1 repeated edge added up"
    )
    assert re.fullmatch(r"fusedmm: warning: odd.txt: .*--missing.*\n", err)
    assert command("embed odd.txt -o z.npz --model spectral --missing=") == 0
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("name", "start"), [("embed", "20 128\nn1 "), ("layout", "node,x,y\n")])
def test_a_dash_is_standard_input_or_output(capsys, monkeypatch, name, start):
    packed = io.BytesIO(gzip.compress(Path("graph.txt").read_bytes()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(packed))
    assert command(f"{name} - -o - --epochs 2") == 0
    out, err = capsys.readouterr()
    assert (out.startswith(start), out.count("\n"), Path("-").exists()) == (True, 21, False)
    assert err.startswith("read standard input")


def test_a_picture_says_which_letters_its_font_lacks(capsys):
    pytest.importorskip("matplotlib")
    Path("cities.csv").write_text("東京,Zoë\n", encoding="utf-8")
    assert command("layout cities.csv -o p.png") == 0
    assert "the font lacks '東京'" in capsys.readouterr().err


def test_layout_files():
    pytest.importorskip("matplotlib")
    with open("odd.labels", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows((node, f"{node}!") for node in ODD)
    for name in ("p.png", "p.svg", "p.csv"):
        assert command(f"layout odd.csv -o {name} --labels odd.labels") == 0
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")
    texts = {element.text for element in ElementTree.parse("p.svg").findall(".//{*}text")}
    assert texts == {*ODD, *(f"{node}!" for node in ODD)}
    header, *rows = read_csv("p.csv")
    assert (header, rows[2][:2]) == (["node", "class", "x", "y"], ["'=1+1", "'=1+1!"])
    xy = fm.layout(fm.read_graph("odd.csv")[0], rng=0)
    np.testing.assert_array_equal(np.float32([row[2:] for row in rows]), xy)


@pytest.mark.parametrize("line", ["embed --epochs 5", "embed --model spectral", "layout"])
def test_a_bar_on_a_terminal(capsys, monkeypatch, line):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert command(f"{line} graph.txt -o z.csv") == 0
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "options", "is_noted"),
    [
        ("embed", {"model": "spectral"}, False),
        ("embed --no-weighted", {"model": "spectral", "weighted": False}, False),
        ("embed --epochs 1200", {"model": "student_t"}, True),
        ("embed --walk-length 0", {"model": "student_t", "walk_length": 0}, True),
        ("embed --init spectral", {"model": "student_t", "init": "spectral"}, True),
        ("embed --weighted --init spectral", {"weighted": True, "init": "spectral"}, False),
        ("embed --model spectral", {"model": "spectral"}, False),
        ("embed --model spectral --no-weighted", {"model": "spectral", "weighted": False}, False),
        ("layout", {}, True),
        ("layout --weighted", {"weighted": True}, False),
    ],
)
def test_weights_are_used_or_said_not_to_be(capsys, line, options, is_noted):
    Path("heavy.txt").write_text("a b 1\nb c 5\nc d 2\nd a 9\na c 1\n")
    assert command(f"{line} heavy.txt -o z.csv") == 0
    assert ("--weighted uses them" in capsys.readouterr().err) == is_noted
    wanted = getattr(fm, line.split()[0])(fm.read_graph("heavy.txt")[0], rng=0, **options)
    np.testing.assert_array_equal(np.float32([row[1:] for row in read_csv("z.csv")[1:]]), wanted)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("embed absent.txt -o z.csv", "No such file"),
        ("embed graph.txt -o absent/z.csv", f"absent{os.sep}z.csv cannot be written"),
        ("embed graph.txt -o .", "no regular file"),
        ("embed graph.txt -o graph.txt", "also an input"),
        ("embed graph.txt -o z.png", "extension '.png'"),
        ("layout graph.txt -o z.npz", "extension '.npz'"),
        ("embed graph.txt", "required: -o"),
        ("embed graph.txt -o z.csv --dim x", "invalid int"),
        ("embed graph.txt -o z.csv --dim 0", "dim is 0"),
        ("embed graph.txt -o z.csv --dim 99999999999999", "dim=99999999999999"),
        ("embed graph.txt -o z.csv --seed -1", "--seed is -1"),
        ("embed graph.txt -o z.csv --encoding x", "encoding is 'x'"),
        ("embed graph.txt -o z.csv --columns 0,5", "no column 5"),
        ("layout graph.txt -o z.csv --model x", "model is 'x'"),
        ("layout graph.txt -o z.csv --labels odd.csv", "odd.csv: it gives no node"),
        ("embed graph.txt -o z.csv --model spectral", "'spectral' does not train"),
        ("layout signed.txt -o z.csv --weighted", "weight -2.0; expected none under 0"),
        ("embed twins.csv -o z.txt", "'a b' and 'a_b' would become one"),
    ],
)
def test_user_errors_are_one_line_and_come_before_the_work(capsys, line, cause):
    Path("twins.csv").write_text("a b,a_b\n")
    Path("signed.txt").write_text("a b 1\nb c -2\n")
    before = sorted(os.listdir())
    assert command(f"{line} --epochs 999999999999") in (1, 2)
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize(
    ("line", "module", "extra"),
    [
        ("embed -o z.csv --labels labels.txt", "sklearn", "score"),
        ("layout -o p.png", "matplotlib", "plot"),
    ],
)
def test_a_missing_extra_is_named(capsys, monkeypatch, line, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert command(f"{line} graph.txt --epochs 999999999999") == 1
    assert f"fusedmm[{extra}]" in capsys.readouterr().err


def test_an_interrupted_write_keeps_the_old_file(monkeypatch):
    def interrupted(file, *arguments):
        file.write(b"part")
        raise KeyboardInterrupt

    Path("z.npz").write_text("old")
    before = sorted(os.listdir())
    monkeypatch.setattr(vector_files, "write_npz", interrupted)
    assert command("embed graph.txt -o z.npz --epochs 1") == 130
    assert (Path("z.npz").read_text(), sorted(os.listdir())) == ("old", before)


def test_published_files(real_graphs, capsys):
    refused = {"young1c.mtx": "complex"}
    for path in (real_graphs / "files").iterdir():
        for name in ("embed", "layout"):
            status = _cli.main([name, str(path), "-o", "z.csv", "--epochs", "2", "--no-weighted"])
            assert status == (path.name in refused)
            assert re.search(refused.get(path.name, "^$"), capsys.readouterr().err)


def test_a_pipe_in_a_windows_code_page_takes_any_name(monkeypatch):
    Path("图.csv").write_text("起点,终点,weight\na,b,1\nb,c,1\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert command("embed 图.csv -o z.txt --dim 2 --epochs 1") == 0
    assert pipe.buffer.getvalue().startswith(rb"read \u56fe.csv")


def test_a_result_is_kept_if_the_output_was_opened_meanwhile(monkeypatch, capsys):
    def refuse(*paths):
        raise PermissionError(13, "Access is denied")

    Path("z.txt").write_text("earlier")
    with open("z.txt"):
        if sys.platform != "win32":
            monkeypatch.setattr(Path, "replace", refuse)
        assert command("embed graph.txt -o z.txt --dim 2 --epochs 1") == 1
    (kept,) = Path().glob("z-*.txt")
    assert kept.name in capsys.readouterr().err
    assert (kept.read_text()[:5], Path("z.txt").read_text()) == ("20 2\n", "earlier")
