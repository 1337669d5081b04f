"""tune, its cache, pickles of tuned plans, explain, and the command. A fake clock ranks them."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from support import STORED, assert_close, chosen, features, printed_by

import fusedmm as fm
from fusedmm import _cli
from fusedmm._backends.cpu.candidates import CPU
from fusedmm._core import timing
from fusedmm._planning import model
from fusedmm._planning.choosing import choose
from fusedmm._planning.strategies import PLAIN, Strategy, Work
from fusedmm._tuning import tuner

A = sp.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (9000, 9000), "csr")
x = features(9000, dtype=np.float64)
PRODUCT = Work("vector", 1, "float64", is_product=True)
SLICES, DIAGONALS = Strategy(format="slices"), Strategy(format="diagonals")


class Clock:
    """An spmv that takes as long as its layout is said to."""

    def __init__(self):
        self.now, self.calls, self.wrong = 0.0, 0, None
        self.seconds = {PLAIN: 0.04, SLICES: 0.031, DIAGONALS: 0.035}

    def perf_counter(self):
        return self.now

    def spmv(self, P, x):
        result = fm.spmv(P, x)
        (strategy,) = chosen(P)
        self.now, self.calls = self.now + self.seconds[strategy], self.calls + 1
        return result + 1e-6 * (strategy == self.wrong)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (timing, tuner):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "_TURN_S", 1e-5)
    return tmp_path / "tuning-1"


def choice(P, work=PRODUCT):
    return choose(P._state.choices, CPU, work, P._state.structure.features)


def test_the_fastest_is_kept_whatever_the_model_says(clock):
    P = fm.tune(clock.spmv, A, x)
    assert (choice(fm.plan(A)), choice(P)) == (DIAGONALS, SLICES)
    assert_close(P @ x, A @ x)
    assert re.search(r"\* sliced ELL +[\d.]+ ms +31 ms", P.explain())
    assert re.search(r"chose sliced ELL: .* pays after \d+ calls?, by the measured", P.explain())


def test_none_is_kept_that_is_not_clearly_faster(clock):
    clock.seconds |= {SLICES: 0.0399, DIAGONALS: 0.05}
    assert choice(fm.tune(clock.spmv, A, x)) == PLAIN


def test_none_is_kept_that_disagrees(clock):
    clock.wrong = SLICES
    P = fm.tune(clock.spmv, A, x)
    assert choice(P) == DIAGONALS
    assert re.search(r"sliced ELL .* disagreed", P.explain())


def test_a_result_that_cancels_is_no_disagreement(clock):
    B = sp.diags([0.1, 0.2, -0.3], [-1, 0, 1], (9000, 9000), "csr")[1:-1]
    B.indices, B.data = B.indices.reshape(-1, 3)[:, ::-1].ravel(), B.data[::-1].copy()
    assert "disagreed" not in fm.tune(clock.spmv, B, np.ones(9000)).explain()


def test_a_search_cut_short_is_resumed_by_a_larger_budget(clock):
    assert choice(fm.tune(clock.spmv, A, x, budget=0.5)) == DIAGONALS
    assert choice(fm.tune(clock.spmv, A, x, budget=0.4)) == DIAGONALS
    assert choice(fm.tune(clock.spmv, A, x, budget=5)) == SLICES


def measures(clock, *operands):
    before = clock.calls
    fm.tune(clock.spmv, *operands)
    return clock.calls > before + 1


def test_the_cache_is_by_structure_dtype_and_hardware(clock, monkeypatch):
    assert measures(clock, A, x)
    assert not measures(clock, 2 * A.tocsc(), -x)
    assert measures(clock, A[1:], x)
    assert measures(clock, A.astype("f4"), x.astype("f4"))
    monkeypatch.setattr(model, "hardware", lambda: "another machine")
    assert measures(clock, A, x)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text.replace("slices", "panels"),
        lambda text: text.replace('"records"', '"others"'),
        lambda text: "[1]",
        lambda text: "\udcff",
        lambda text: "[" * 100_000,
    ],
)
def test_a_damaged_entry_is_ignored(clock, cache, damage):
    fm.tune(clock.spmv, A, x)
    (entry,) = cache.iterdir()
    assert json.loads(entry.read_text())["version"] == 1
    entry.write_text(damage(entry.read_text()), errors="surrogateescape")
    assert measures(clock, A, x)
    assert not measures(clock, A, x)


def test_another_matrixs_entry_is_ignored(clock, cache):
    fm.tune(clock.spmv, A[1:], x)
    (foreign,) = cache.iterdir()
    fm.tune(clock.spmv, A, x)
    for entry in cache.iterdir():
        entry.write_bytes(foreign.read_bytes())
    assert measures(clock, A, x)


def test_an_unusable_cache_costs_only_time(clock, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FUSEDMM_CACHE_DIR", str(tmp_path / "file"))
    assert choice(fm.tune(clock.spmv, A, x)) == SLICES


def test_tuning_is_passed_on(clock):
    given = fm.plan(A)
    P = fm.tune(clock.spmv, given, x)
    assert choice(given) == DIAGONALS
    heirs = P.T, P.with_values(-P.data), pickle.loads(pickle.dumps(P)), fm.plan(P)
    assert [choice(heir) for heir in heirs] == [SLICES] * 4
    clock.seconds[SLICES] = 1
    both = fm.tune(clock.spmv, P.with_values(P.data.astype("f4")), x.astype("f4"))
    assert len(both._state.choices.records) == 2
    assert choice(both) == SLICES


def test_a_pickle_opens_under_another_instruction_set(clock, tmp_path):
    (tmp_path / "plan").write_bytes(pickle.dumps((fm.tune(clock.spmv, A, x), x, A @ x)))
    code = f"""
        import pickle, numpy as np
        P, x, wanted = pickle.load(open({str(tmp_path / "plan")!r}, "rb"))
        print(np.allclose(P @ x, wanted), len(pickle.loads(pickle.dumps(P))._state.choices.records))
    """
    assert printed_by(code, FUSEDMM_ISA="baseline") == "True 1"


def test_stored_tuning_opens(monkeypatch, cache):
    stored = STORED
    monkeypatch.setattr(model, "hardware", lambda: "a test")
    assert choice(pickle.loads((stored / "plan-v2-tuned.pickle").read_bytes())) == SLICES
    cache.mkdir(0o700)
    for entry in (stored / cache.name).iterdir():
        (cache / entry.name).write_bytes(entry.read_bytes())
    assert choice(fm.tune(fm.spmv, sp.identity(3), np.ones(3))) == SLICES


X = features(9000, 16, dtype=np.float64)


@pytest.mark.parametrize(
    ("fn", "args", "options"),
    [
        (fm.spmm, (X,), {"reduce": "max", "out": np.empty_like(X)}),
        (fm.spmm, (X.astype(np.float16),), {}),
        (fm.spmm, (X * 1j,), {}),
        (fm.sddmm, (X, X), {}),
        (fm.fusedmm, (X, X, "student_t"), {}),
        (fm.attention, (X, X, X), {}),
        (fm.edge_softmax, (A.data,), {}),
        (fm.spgemm, (A,), {"top_k": 2}),
        (fm.aggregate, (np.abs, fm.cols(X)), {"schedule": fm.Schedule(column_block=4000)}),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_every_kernel_can_be_tuned(fn, args, options):
    wanted = fn(A, *args, **options).copy()
    P = fm.tune(fn, A, *args, budget=0.2, **options)
    assert float(abs(fn(P, *args, **options) - wanted).max()) < 1e-12
    assert "disagreed" not in P.explain()


@pytest.mark.parametrize(
    ("fn", "options", "error", "message"),
    [
        ("spmv", {}, TypeError, "fn is of type str"),
        (fm.spmv, {"budget": 0}, ValueError, "budget is 0"),
        (fm.spmv, {"budget": float("nan")}, ValueError, "budget is nan"),
        (fm.spmv, {"budget": "1"}, TypeError, "budget is of type str"),
        (fm.spmm, {"reduce": "most"}, ValueError, "reduce is 'most'"),
    ],
)
def test_wrong_arguments(fn, options, error, message):
    with pytest.raises(error, match=message):
        fm.tune(fn, A, x, **options)


@pytest.mark.parametrize("op", ["spmv", "sigmoid"])
def test_the_command(op, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(timing, "wait_for_quiet", lambda: None)
    monkeypatch.chdir(tmp_path)
    sp.save_npz("A.npz", A)
    assert _cli.main(["tune", "A.npz", "--op", op, "--dtype", "float64", "--plot"]) == 0
    assert re.search(
        r"26,998 edges.*bandwidth.*predicted +measured.*chose", capsys.readouterr().out, re.S
    )
    assert Path("tune.png").read_bytes().startswith(b"\x89PNG")


def test_the_library_finds_what_the_command_tuned(tmp_path, clock):
    sp.save_npz(tmp_path / "A.npz", A)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_cli.tuning, "spmv", clock.spmv)
        assert _cli.main(["tune", str(tmp_path / "A.npz"), "--op=spmv", "--dtype=float64"]) == 0
    assert not measures(clock, A, x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--op", "spmv", "--width", "3"], "expected 1 for spmv"),
        (["--plot", "A.npz"], "expected a name in .png"),
        (["--budget", "-1"], "budget is -1"),
    ],
)
def test_the_commands_errors(options, message, tmp_path, capsys):
    sp.save_npz(tmp_path / "A.npz", A)
    assert _cli.main(["tune", str(tmp_path / "A.npz"), *options]) == 1
    assert message in capsys.readouterr().err
