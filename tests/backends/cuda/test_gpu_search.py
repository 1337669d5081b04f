"""An agent's CUDA kernel goes through the same verifier, and serves operands on a GPU."""

from pathlib import Path

import numpy as np
import pytest
import reference
from agents import Scripted, edited, fix_gains
from gpu_support import IS_REAL, up
from support import assert_close, features, matrix

import fusedmm as fm
from fusedmm._backends.cuda import candidates, written
from fusedmm._planning.strategies import Mapping

A = matrix([3, 0, 40, 1] * 70 + [5], 90)


@pytest.fixture(autouse=True)
def launches(monkeypatch, tmp_path):
    """The names of the written kernels that this process launches."""
    fix_gains(monkeypatch, 1.3)
    monkeypatch.setenv("FUSEDMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(candidates, "mappings_for", lambda work: [Mapping()])
    if not IS_REAL:  # for the child process
        (tmp_path / "cupy.py").write_text("import shim\nshim.install()\n", encoding="utf-8")
        for folder in (Path(__file__).parent, tmp_path):
            monkeypatch.syspath_prepend(folder)
    found, launch = [], written.launch
    monkeypatch.setattr(
        written, "launch", lambda *a, **named: found.append(a[1]) or launch(*a, **named)
    )
    return found


def test_a_pattern(launches):
    X, Y = features(281, 5), features(90, 5)
    agent = Scripted(
        edited("i < ROWS", "i <= ROWS - 2"), edited("real *z", "call->Z[-1] = 0; real *z"), edited()
    )
    P = fm.tune(fm.fusedmm, A, up(X), up(Y), "sigmoid", budget=600, agent=fm.Agent(agent, rounds=4))
    assert "row 280 of 281" in agent.requests[2][-1]["content"]
    assert "wrote outside Z" in agent.requests[3][-1]["content"]
    launches.clear()
    wanted = reference.fusedmm(A, X, Y, "sigmoid")
    assert_close(fm.fusedmm(P, up(X), up(Y), "sigmoid").get(), wanted)
    assert_close(fm.fusedmm(P, X, Y, "sigmoid"), wanted)
    assert launches == ["fm_launch"]


def test_a_sparse_product(launches):
    a, b = matrix([4, 0, 9] * 10, 30, seed=0), matrix([4, 0, 9] * 10, 30, seed=1)
    a.data, b.data = np.round(a.data * 2), np.round(b.data * 2)
    P = fm.tune(fm.spgemm, a, up(b), budget=600, agent=fm.Agent(Scripted(edited()), rounds=2))
    launches.clear()
    found, wanted = fm.spgemm(P, up(b)).get(), fm.spgemm(a, b, sort_indices=True)
    assert launches == ["fm_launch"]
    for part in ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(found, part), getattr(wanted, part))
