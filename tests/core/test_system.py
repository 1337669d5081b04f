"""What differs by operating system."""

import pickle
import tracemalloc

import numpy as np
import pytest
from support import STORED, assert_same_bits, features, matrix

import fusedmm as fm
from fusedmm._backends.cpu import written
from fusedmm._core import system


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (r"C:\mingw\bin\gcc.exe -m64", [r"C:\mingw\bin\gcc.exe", "-m64"]),
        (r'"C:\Program Files\gcc.exe" -m64', [r"C:\Program Files\gcc.exe", "-m64"]),
        (r'"\\server\tools\gcc.exe"', [r"\\server\tools\gcc.exe"]),
    ],
)
def test_a_windows_path_keeps_its_backslashes(command, words, monkeypatch):
    monkeypatch.setattr(system, "IS_WINDOWS", True)
    assert system.split_command(command) == words


def test_a_search_needs_linux(monkeypatch):
    monkeypatch.setattr(system, "IS_LINUX", False)
    with pytest.raises(OSError, match="a search by a model needs Linux"):
        fm.tune(fm.spmm, matrix([3] * 5, 5), features(5, 8), agent=pytest.fail)


def test_off_linux_a_pickled_plan_runs_the_built_in_kernel(monkeypatch):
    monkeypatch.setattr(system, "IS_LINUX", False)
    monkeypatch.setattr(written.Converted, "run", lambda *given: pytest.fail("it ran"))
    P, x = pickle.loads((STORED / "plan-v2-written.pickle").read_bytes()), np.arange(3.0)
    assert_same_bits(P @ x, x)


@pytest.mark.parametrize("keep", [lambda Z: Z, lambda Z: Z[5:].T, memoryview])
def test_a_result_that_is_still_held_is_not_written_over(keep):
    A, X = matrix([3] * 4000, 50), features(50, 64)
    held = [keep(fm.spmm(A, X * k)) for k in range(12)]
    for k, result in enumerate(held):
        assert_same_bits(np.asarray(result), np.asarray(keep(fm.spmm(A, X * k))))


def test_results_of_passing_sizes_are_given_back():
    A = matrix([3] * 3001, 50)
    tracemalloc.start()
    sizes = [fm.spmm(A, features(50, width)).nbytes for width in (101, 103, 107)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < min(sizes)


@pytest.mark.skipif(not system.IS_WINDOWS, reason="elsewhere, malloc keeps freed blocks")
def test_a_loop_takes_no_new_memory():
    A, X = matrix([3] * 3001, 50), features(50, 109)
    for _ in range(2):
        size = fm.spmm(A, X).nbytes
    tracemalloc.start()
    fm.spmm(A, X)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size / 2
