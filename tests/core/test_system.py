"""What differs by operating system."""

import pickle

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
