"""The contract's example is right for every problem, and subtler faults than a crash are caught."""

import itertools
import time

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from support import ROOT, assert_close, awkward_matrix, matrix, operands

import fusedmm as fm
from fusedmm._api.plan import plan_on
from fusedmm._backends.cpu.candidates import CPU
from fusedmm._backends.lookup import backend_for
from fusedmm._core.pattern import NAMED_PATTERNS, SPMM_PATTERNS
from fusedmm._planning.outcomes import Problem
from fusedmm._tuning.search import child, contest
from fusedmm._tuning.search.example import example_for
from fusedmm._tuning.search.verifier import Verifier

A = matrix([3, 0, 40, 1] * 150 + [5], 90)


def case_for(A, pattern, width=5, dtype="float32", is_weighted=True):
    return contest._case_for(
        fm.plan(A), Problem(pattern, width, dtype, is_weighted), None, backend_for([])
    )


def some_patterns():
    """Each member of each stage at least once."""
    stages = (reference.VOPS, reference.ROPS, reference.SOPS, reference.MOPS, reference.AOPS)
    for vop, rop, sop, mop, aop in itertools.islice(zip(*map(itertools.cycle, stages)), 11):  # noqa: B905
        takes_roots = sop in ("fr", "linlog", "forceatlas", "student_t")
        rop = "sqnorm" if takes_roots else rop
        yield vop, rop, sop, "mul_col" if vop == "row" or (mop == "none" != rop) else mop, aop
    yield "add", "none", "tanh", "none", "min"


@pytest.mark.parametrize(("number", "stages"), list(enumerate(some_patterns())), ids=str)
def test_the_example_passes_the_checks_and_the_reference(number, stages, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(child, "_limit_resources", lambda size: None)
    monkeypatch.setattr(child.signal, "setitimer", lambda *alarm: None)
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=number, new=np.random.default_rng: new(seed)
    )
    B, dtype, is_weighted = awkward_matrix(), ["float32", "float64"][number % 2], number % 3 > 0
    case = case_for(B, fm.Pattern(*stages), 7, dtype, is_weighted)
    source = case.source_around(example_for(case))
    child._Examination(case, source).check()

    P = plan_on(case.with_kernel(fm.plan(B)._state, source))
    X, Y = operands(B, 7, dtype)
    found = fm.fusedmm(P, X, Y, case.problem.pattern, weighted=is_weighted)
    assert_close(found, reference.fusedmm(B, X, Y, stages, weighted=is_weighted))
    assert P._state.written_for(CPU, case.problem)


FAULTS = {
    "reads past Y": (
        ("* y[k]", "* y[k] + 0 * ((volatile real *)call->Y)[COLUMNS * WIDTH]"),
        "crashed",
    ),
    "reads before Y": (("* y[k];", "* y[k]; ((volatile real *)call->Y)[-1];"), "crashed"),
    "writes past Z": (("real *z =", "call->Z[ROWS * WIDTH] = 0; real *z ="), "wrote outside Z"),
    "writes to its state": (
        ("real *z =", "*(volatile real *)values = *values; real *z ="),
        "crashed",
    ),
    "adds to garbage": (("z[k] = 0;", ";"), "may not have been written"),
    "skips zeros": (("z[k] += v;", "if (values[e] != 0) z[k] += v;"), "in A's values too"),
    "drops NaN": (("z[k] += v;", "if (v == v) z[k] += v;"), "With infinities and NaN"),
    "rounds the values": (("values[e] *", "(values[e] + 4096 - 4096) *"), "first wrong"),
    "keeps a global": (("real *z =", "static volatile int n; n++; real *z ="), "static variable"),
    "depends on alignment": (
        ("z[k] += v;", "z[k] += (size_t)call->Y % 64 ? v * 1.0000002f : v;"),
        "bits change",
    ),
    "asks for too much": (("return EDGES", "return 99999 * EDGES"), "state_bytes is"),
    "takes all memory": (
        ("memcpy(", "for (int k = 0; k < 64; k++) *(volatile char *)malloc(1L << 30) = 1; memcpy("),
        "crashed in convert",
    ),
    "rounds upward": (
        ("real *z =", "fesetround(FE_UPWARD); real *z ="),
        "changes the rounding mode",
    ),
    "cuts a corner for equal values": (
        ("values[e] *", "(values[0] == values[1] ? 1 : values[e]) *"),
        "all of A's values equal",
    ),
    "clamps a feature": (
        ("* y[k];", "* (y[k] > 100 && y[k] < INFINITY ? 100 : y[k]);"),
        "huge feat",
    ),
    "overflows as float16": (
        ("values[e] *", "(values[e] > 65504 ? INFINITY : values[e]) *"),
        "huge val",
    ),
    "flushes small values": (
        ("values[e] *", "(fabs(values[e]) < 1e-12 ? 0 : values[e]) *"),
        "tiny val",
    ),
    "flushes small features": (("* y[k];", "* (fabs(y[k]) < 1e-12 ? 0 : y[k]);"), "tiny features"),
    "exits": (("real *z =", "_Exit(0); real *z ="), "exit status 0"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults(fault, tmp_path):
    (old, new), wanted = FAULTS[fault]
    case = case_for(A, SPMM_PATTERNS["sum"])
    assert old in example_for(case)
    verdict = Verifier(case, tmp_path, time.perf_counter() + 600)(
        "#include <fenv.h>\n" + example_for(case).replace(old, new)
    )
    assert wanted in verdict.fault
    assert str(tmp_path) not in verdict.fault


@pytest.mark.parametrize(
    ("old", "new", "wanted"),
    [
        ("(s != 0) ? s : 1)) : 0", "s)) : 1 / s", "With coincident points"),
        ("real s = 0;", "real s = 0; if ((size_t)y % 16) abort();", "off any alignment"),
    ],
)
def test_faults_that_usual_operands_hide(old, new, wanted, tmp_path):
    case = case_for(A, NAMED_PATTERNS["fr"], 16)
    verify = Verifier(case, tmp_path, time.perf_counter() + 600)
    assert wanted in verify(example_for(case).replace(old, new)).fault


@pytest.mark.parametrize("asks", [0, 1])
def test_a_kernel_may_ask_for_a_step_at_each_threads_start(asks, tmp_path):
    case = case_for(A, SPMM_PATTERNS["sum"])
    size, head = "COLUMNS * WIDTH * sizeof(real)", "int phase, int64_t task) {"
    code = example_for(case).replace("call->Y", "(const real *)call->scratch")
    code = code.replace(
        head, f"{head} if (phase < 0) {{ memcpy(call->scratch, call->Y, {size}); return; }}"
    )
    code = code.replace(
        "needs->tasks", f"*needs = (fm_needs){{{{0}}, {size}, 0, {asks}}}; needs->tasks"
    )
    verdict = Verifier(case, tmp_path, time.perf_counter() + 600)(code, example_for(case))
    assert (verdict.fault == "") == bool(asks)
    assert len(verdict.gains) == 2 * asks


def test_the_budget_ends_a_child(tmp_path):
    case = case_for(A, SPMM_PATTERNS["sum"])
    assert "budget ran out" in Verifier(case, tmp_path, 0)(example_for(case)).fault


@pytest.mark.parametrize(
    ("name", "width", "dtype"), [("wang4_spmv", 1, "float64"), ("bcsstk32_spmm", 32, "float32")]
)
def test_the_worked_examples_are_correct(name, width, dtype, real_graphs, tmp_path):
    B = sp.load_npz(real_graphs / f"{name.partition('_')[0]}.npz")
    code = (ROOT / "examples" / "kernels" / f"{name}.c").read_text("utf-8")
    case = case_for(B, SPMM_PATTERNS["sum"], width, dtype)
    assert Verifier(case, tmp_path, time.perf_counter() + 600)(code).fault == ""
