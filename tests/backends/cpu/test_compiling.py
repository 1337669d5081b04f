"""The generated source, the compiler and its cache."""

import stat
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from per_edge import check, gallery
from support import features, matrix, posix_only, printed_by, small_matrix

import fusedmm as fm
from fusedmm._backends.cpu.codegen import compiler, requests
from fusedmm._core import system

A, Y = small_matrix(), features(13, 64)
SUM_OF_SQUARES = """
    import warnings, numpy as np, scipy.sparse as sp, fusedmm as fm
    warnings.simplefilter("error")
    print(fm.aggregate(sp.csr_array([[1, 1]]), np.square, fm.cols([3.0, 4.0])))
"""
COUNTING_COMPILER = """
import subprocess, sys
with open(__file__ + ".runs", "a") as runs:
    runs.write(".")
sys.exit(subprocess.call({} + sys.argv[1:]))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and a compiler that counts its runs."""
    counting = tmp_path / "cc"
    counting.write_text(COUNTING_COMPILER.format(compiler.command()), encoding="utf-8")
    (tmp_path / "cc.runs").touch()
    monkeypatch.setenv("CC", f'"{sys.executable}" "{counting}"')
    monkeypatch.setenv("FUSEDMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "edge-functions-1"


def compilations(cache):
    return len((cache.parent.parent / "cc.runs").read_text())


def as_a_new_process():
    requests._ready.cache_clear()
    compiler._load.cache_clear()
    check(A, np.abs, fm.cols(Y))


def test_processes_share_the_cache_even_at_once(cache):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(printed_by, [SUM_OF_SQUARES] * 3)) == ["[25.]"] * 3
    before = compilations(cache)
    assert printed_by(SUM_OF_SQUARES) == "[25.]"
    assert compilations(cache) == before
    assert sorted(path.suffix for path in cache.iterdir()) == [".c", system.LIBRARY_SUFFIX]


@posix_only
def test_the_cache_is_private(cache):
    as_a_new_process()
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


@posix_only
@pytest.mark.parametrize("kept", [0, 5000, -1])
def test_a_truncated_entry_is_replaced(cache, kept):
    as_a_new_process()
    (entry,) = cache.glob("*.so")
    whole = entry.read_bytes()
    entry.unlink()  # this process may have it mapped
    entry.write_bytes(whole[:kept])
    as_a_new_process()
    as_a_new_process()
    assert compilations(cache) == 2


@posix_only
def test_a_folder_that_others_can_write_to_is_not_used(cache):
    as_a_new_process()
    cache.chmod(0o777)
    as_a_new_process()
    assert compilations(cache) == 2


@posix_only
def test_a_home_that_cannot_be_written(cache, tmp_path, monkeypatch):
    monkeypatch.delenv("FUSEDMM_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    (tmp_path / "home").touch()  # unlike permissions, this stops root too
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    as_a_new_process()
    assert compilations(cache) == 1


def test_other_numbers_and_arrays_need_no_new_compilation(cache):
    for size in (2.5, -7.0):
        operands = fm.cols(Y * size), size
        check(A, lambda y, c, size=size: y * c + (size + 3), *operands)
    assert compilations(cache) == 1


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("no-such-compiler", "not found"),
        (f'"{sys.executable}" -c exit(3)', "exit status 3"),
    ],
    ids=["absent", "failing"],
)
def test_without_a_compiler_numpy_runs_it_and_warns_once(monkeypatch, name, reason):
    monkeypatch.setenv("CC", name)
    monkeypatch.setattr(requests, "_has_warned", False)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        fm.aggregate(A, lambda y: y[5:], fm.cols(Y))
    assert caught[0].filename == __file__
    check(A, lambda y: y[7:], fm.cols(Y))


def test_threads_may_trace_and_compile_at_once():
    def call(k):
        return check(A, lambda y: np.tanh(y[:9]) * (k + 2.5), fm.cols(Y)).shape

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(call, range(12))) == {(10, 9)}


def test_the_source_holds_no_text_of_the_users():
    def fn(marker):
        """marker"""
        return np.tanh(marker)

    fn.__name__ = fn.__qualname__ = "*/ marker"
    source = fm.generated_source(A, fn, fm.cols(Y))
    assert "fm_tanh" in source
    assert "marker" not in source


def last_pass(fn, *operands, **options):
    A = matrix([40] * 13, 13)
    return fm.generated_source(A, fn, *operands, **options).split("const fm_stages")[-2]


def test_work_on_one_vertex_leaves_the_loop_over_edges():
    ends, W = (fm.rows(Y), fm.cols(Y)), features(128, 64)
    assert "fm_tanh" in last_pass(lambda x, y: np.tanh(x * y), *ends)
    assert "fm_tanh" not in last_pass(lambda x, y: np.tanh(x) * np.tanh(y), *ends)
    assert "fm_fma" in last_pass(lambda x, y: (x * y) @ W[:64], *ends, reduce="max")
    for fn in (lambda x, y: (x - y) @ W[:64], lambda x, y: np.concatenate([x, y - x]) @ W):
        assert "fm_fma" not in last_pass(fn, *ends, reduce="max")


def test_common_terms_are_shared():
    twice = last_pass(lambda e: np.exp(e) + np.exp(e), fm.edges(np.ones(520)))
    assert twice.count("fm_exp") == last_pass(np.exp, fm.edges(np.ones(520))).count("fm_exp")


def test_a_calls_schedule_overrides_the_plans():
    def source(A, tile):
        return fm.generated_source(A, np.abs, fm.cols(Y), schedule=fm.Schedule(feature_tile=tile))

    P = fm.plan(A, schedule=fm.Schedule(feature_tile=16))
    assert "16 for each edge" in fm.generated_source(P, np.abs, fm.cols(Y))
    assert source(P, 0) == fm.generated_source(A, np.abs, fm.cols(Y))
    assert source(P, 32) == source(A, 32) != source(A, 0)


@pytest.mark.parametrize("name", ["sigmoid_mlp", "gated_gcn"])
def test_memory_does_not_grow_with_edges_times_width(compiled_or_not, name):
    def peak(degree):
        A = matrix([degree] * 50, 50)
        entry = gallery(A)[name]()
        entry(A)
        tracemalloc.start()
        entry(A)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) - peak(1000) < 50 * 2000 * 4  # one number, not 32, for each further edge
