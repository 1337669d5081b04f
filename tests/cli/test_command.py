"""The fusedmm command, and the choice of instruction set at import."""

import importlib.metadata
import os
import re

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
import threadpoolctl
from support import needs_openmp, printed_by, python, small_matrix

import fusedmm as fm
from fusedmm import _cli, _kernels
from fusedmm._bench import peers
from fusedmm._bench.inputs import power_law_graph
from fusedmm._core import timing

MATRIX_MARKET = "%%MatrixMarket matrix coordinate real general\n% a note\n2 3 2\n1 2 0.5\n2 3 -1\n"


@pytest.fixture
def quick(monkeypatch):
    """Short turns, and SciPy as the only peer."""
    monkeypatch.setattr(timing, "_TURN_S", 1e-5)
    monkeypatch.setattr(timing, "wait_for_quiet", lambda: None)
    monkeypatch.setattr(peers, "_OPTIONAL_PEERS", ())


def test_info():
    text = python("-m", "fusedmm", "info", OMP_NUM_THREADS="1", FUSEDMM_ISA="").stdout
    assert re.search(rf"fusedmm +{re.escape(fm.__version__)}", text)
    usable = filter(_kernels.driver.BUILT_SETS.__contains__, _kernels.driver.cpu_instruction_sets())
    assert re.search(f"instruction set +{next(usable)}", text)
    assert re.search("threads +1 ", text)
    assert ("without OpenMP" in text) != _kernels.driver.HAS_OPENMP


@pytest.mark.parametrize("forced", _kernels.INSTRUCTION_SETS)
def test_forcing_an_instruction_set(forced):
    code = """
        import sys, numpy as np, scipy.sparse as sp
        try:
            import fusedmm
        except ImportError as error:
            sys.exit(print(error))
        fusedmm.spmm(sp.identity(2, format="csr"), np.ones(2))
        print(*[name for name in sys.modules if "_stages_" in name])
    """
    printed = printed_by(code, FUSEDMM_ISA=forced)
    if forced not in _kernels.driver.cpu_instruction_sets():
        assert f"FUSEDMM_ISA is '{forced}', which this CPU lacks" in printed
    elif forced not in _kernels.driver.BUILT_SETS:
        assert f"built without {forced}" in printed
    else:
        assert printed == f"fusedmm._kernels._stages_{forced}_float64"


def test_the_version_is_the_distributions():
    assert fm.__version__ == importlib.metadata.version("fusedmm")


def test_an_unknown_instruction_set():
    stderr = python("-c", "import fusedmm", FUSEDMM_ISA="sse9").stderr
    assert "FUSEDMM_ISA is 'sse9'; expected one of avx512, avx2, baseline" in stderr


def test_importing_needs_no_optional_package():
    code = "import sys, fusedmm; print({'torch', 'ml_dtypes', 'pandas', 'tqdm'} & set(sys.modules))"
    assert printed_by(code) == "set()"


@needs_openmp
def test_bench_sets_and_shows_the_thread_pools(quick, capsys):
    before = threadpoolctl.threadpool_info()
    assert _cli.main(["bench", "--width", "4", "--threads", "1"]) == 0
    pools = re.findall(r"thread pool +\S+ \((\w+)\), limit (\d+)", capsys.readouterr().out)
    assert ("openmp", "1") in pools
    assert {limit for _, limit in pools} == {"1"}
    assert threadpoolctl.threadpool_info() == before


def test_demo(quick, capsys):
    assert _cli.main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "fusedmm[peers]" in printed
    rows = re.findall(r"^(\w[\w ]*?) +64 +[\d.]+ ms .*[\d.]+x$", printed, re.M)
    assert rows == ["spmm", "spmm max", "sddmm", "sigmoid", "attention"]


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_bench_on_a_rectangular_file(quick, capsys, tmp_path, layout):
    sp.save_npz(tmp_path / "a.npz", small_matrix().asformat(layout))
    assert _cli.main(["bench", str(tmp_path / "a.npz"), "--width", "3", "--width", "1"]) == 0
    printed = capsys.readouterr().out
    assert "10 x 13" in printed
    assert re.findall(r"^sigmoid +(\d+)", printed, re.M) == ["3", "1"]


def test_bench_on_published_files(quick, real_graphs):
    paths = sorted((real_graphs / "files").iterdir())
    assert paths
    for path in paths:
        assert _cli.main(["bench", str(path), "--width", "2"]) == 0


def write_broken_npz(path):
    A = small_matrix()
    A.indices[3] = 99
    sp.save_npz(path, A)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("absent.npz", lambda path: None, "No such file"),
        (
            "folder.mtx",
            lambda path: path.mkdir(),
            "Is a directory" if os.name == "posix" else "denied",
        ),
        ("edges.txt", lambda path: path.write_text("1 2\n3"), "line 2"),
        ("blank.npz", lambda path: path.touch(), "cannot be read as a sparse matrix"),
        ("text.npz", lambda path: path.write_text("1 2"), "cannot be read as a sparse matrix"),
        ("dense.npz", lambda path: np.savez(path, a=[1]), "does not contain a sparse"),
        ("broken.npz", write_broken_npz, "column index 99"),
        ("short.mtx", lambda path: path.write_text(MATRIX_MARKET[:-8]), "cannot be read"),
        ("empty.mtx", lambda path: scipy.io.mmwrite(path, sp.coo_array((2, 2))), "no entries"),
    ],
)
def test_a_bad_file_gives_one_line(capsys, tmp_path, name, write, cause):
    write(tmp_path / name)
    assert _cli.main(["bench", str(tmp_path / name)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
    assert cause in line


def test_a_peer_that_disagrees_stops_the_table(quick, capsys, monkeypatch):
    def doubling(inputs):
        return {"spmm": [lambda: 2 * (inputs.A @ inputs.Y)]}

    monkeypatch.setattr(_cli, "installed_peers", lambda: {"Doubler": doubling})
    assert _cli.main(["demo"]) == 1
    assert "spmm: fusedmm and Doubler differ" in capsys.readouterr().err


def test_the_generated_graph_is_symmetric_and_skewed():
    A = power_law_graph(2000, 10_000, skew=0.66)
    lengths = np.diff(A.indptr)
    assert (A != A.T).nnz == 0
    assert A.sum() == 20_000
    assert lengths.max() > 20 * np.median(lengths)
