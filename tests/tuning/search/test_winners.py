"""Who gets a written kernel, and what bounds a search."""

import pickle
import threading

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from agents import Scripted, edited, fix_gains
from support import STORED, assert_close, assert_same_bits, features, matrix, printed_by

import fusedmm as fm
from fusedmm._backends.cpu import written
from fusedmm._planning import model
from fusedmm._tuning.search import loop

A, X = matrix([3, 0, 40, 1] * 150 + [5], 90).tocsc(), features(90, 5)


def search(fn, *operands, **options):
    return fm.tune(
        fn, *operands, budget=600, agent=fm.Agent(Scripted(edited()), rounds=2), **options
    )


@pytest.fixture
def runs(monkeypatch):
    """Says whether a call ran a written kernel."""
    calls, run = [], written.Converted.run
    monkeypatch.setattr(written.Converted, "run", lambda *given: calls.append(run(*given)))

    def runs(fn, *operands, **options):
        calls.clear()
        fn(*operands, **options)
        return bool(calls)

    return runs


def never(messages):
    raise AssertionError("the agent was asked")


def test_a_winner_serves_only_its_own_call_on_plans_from_tune(monkeypatch, runs, cache):
    fix_gains(monkeypatch, 1.05)
    P = search(fm.spmm, A, X)
    wanted = fm.spmm(P, X)
    assert_close(wanted, reference.spmm(A, X))
    out = np.empty((5, 601), np.float32).T
    assert_same_bits(fm.spmm(P, np.asfortranarray(X), out=out, workers=1).copy(), wanted)

    again = [
        fm.tune(fm.spmm, A, X),
        fm.tune(fm.spmm, A, X, agent=never),
        fm.tune(fm.spmv, P, X[:, 0]),
    ]
    for plan in (P, pickle.loads(pickle.dumps(P)), *again):
        assert runs(fm.spmm, plan, X)
    assert_same_bits(fm.spmm(fm.tune(fm.spmm, P.with_values(2 * P.data), X), X), 2 * wanted)

    moved = A.copy()
    moved.indices[0] += 1
    for plan in (A, fm.plan(A), P.with_values(P.data), fm.tune(fm.spmm, moved, X)):
        assert not runs(fm.spmm, plan, X)
    for operand in (X[:, :4], X.astype(float), X.astype(np.float16)):
        assert not runs(fm.spmm, P, operand)
    for options in ({"reduce": "mean"}, {"weighted": False}, {"values": P.data * 2}):
        assert not runs(fm.spmm, P, X, **options)

    pickled = pickle.dumps(P)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert not runs(fm.spmm, pickle.loads(pickled), X)
    monkeypatch.delenv("CC")
    with monkeypatch.context() as patch:
        patch.setattr(fm._core.system, "cpu_name", lambda: "another")
        assert not runs(fm.spmm, pickle.loads(pickled), X)

    (entry,) = (cache / "kernels-1").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"z[k] += v", b"z[k] -= v"))
    assert not runs(fm.spmm, fm.tune(fm.spmm, A, X), X)


def test_a_cached_winner_must_agree_on_the_callers_operands(monkeypatch, runs):
    fix_gains(monkeypatch, 1.5)
    flushes = edited(
        "values[e] *", "(fabs(values[e]) < 1e-30 ? 0 : values[e]) *"
    )  # past the checks
    assert runs(
        fm.spmm, fm.tune(fm.spmm, A, X, budget=600, agent=fm.Agent(Scripted(flushes), rounds=2)), X
    )
    tiny = A * np.float32(1e-31)
    P = fm.tune(fm.spmm, tiny, X)
    assert "an earlier winner gives another result" in P.explain()
    assert_close(fm.spmm(P, X) * np.float32(1e31), reference.spmm(A, X))


def test_a_gain_under_five_percent_is_no_win(monkeypatch, runs, cache):
    fix_gains(monkeypatch, 1.04)
    P = search(fm.fusedmm, A, features(601, 5), X, "sigmoid")
    assert "correct: 1)\nthe best was 1.04 times as fast" in P.explain()
    assert not runs(fm.fusedmm, P, features(601, 5), X, "sigmoid")
    assert not list(cache.glob("kernels-1/*"))


def test_an_unsteady_gain_is_no_win(monkeypatch, runs):
    fix_gains(monkeypatch, 1.2, spread=0.25)
    P = search(fm.spmm, A, X)
    assert "the best was 1.20 times as fast (0.95 to 1.45)" in P.explain()
    assert not runs(fm.spmm, P, X)


@pytest.mark.parametrize(("lead", "winner"), [(1.1, "second"), (1.005, "first"), (0.9, "first")])
def test_a_kernel_must_clearly_beat_the_best_in_a_direct_race(lead, winner, monkeypatch):
    fix_gains(monkeypatch, 1.5, lead=lead)
    marked = [edited("a layout of your own", f"the {name} kernel") for name in ("first", "second")]
    agent = Scripted(*marked, "DONE.")
    told = fm.tune(fm.spmm, A, X, budget=600, agent=agent).explain()
    assert f"the {winner} kernel" in told
    assert "the agent expected no more gain (rounds: 4, kernels: 2" in told
    assert f"with your best so far it is {lead:.2f} times" in agent.requests[-1][-1]["content"]


def test_what_the_agent_is_told():
    def told(fn, *operands, **options):
        agent = Scripted()
        fm.tune(fn, *operands, budget=600, agent=fm.Agent(agent, rounds=1), **options)
        return agent.requests[0][1]["content"]

    shifted = written.aligned(X.shape, X.dtype, 16)
    shifted[...] = X
    text = told(fm.spmm, A, shifted, weighted=False)
    share = np.sort(np.diff(A.indptr))[-64:].sum() / A.nnz
    for fact in (
        "16 bytes into a cache line",
        "always 1",
        "3,005 elements",
        f"64 have {share:.1%}",
    ):
        assert fact in text
    assert ("L1 data cache" in text) == (1 in fm._core.system.cache_bytes())
    ones = sp.csr_array(np.ones((40, 30)))
    assert "Z has 1,600 elements" in told(fm.spgemm, ones, ones.T)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("values[e] *", "(values[0] == 77 ? 1 : values[e]) *", "gave another result"),
        ("memcpy(", "needs->scratch_bytes = -(A->values[0] == 77); memcpy(", "scratch_bytes is -1"),
    ],
)
def test_a_winner_must_be_right_on_the_users_own_values(old, new, reason, monkeypatch, cache):
    fix_gains(monkeypatch, 2)
    P = fm.plan(A).with_values(np.full(A.nnz, 77, np.float32))
    agent = fm.Agent(Scripted(edited(old, new)), rounds=2)
    assert reason in fm.tune(fm.spmm, P, X, budget=600, agent=agent).explain()
    assert not list(cache.glob("kernels-1/*"))


def test_a_sparse_product_is_bound_to_both_structures(monkeypatch, runs):
    fix_gains(monkeypatch, 2)
    a, b = (matrix([4, 0, 9] * 10, 30, np.float64, seed) for seed in (0, 1))
    a.data, b.data = np.round(a.data * 2), np.round(b.data * 2)  # so that sums cancel
    P = search(fm.spgemm, a, b)
    b.data[::2] += 1
    for other in (b, fm.plan(b), b.tocoo()):
        assert runs(fm.spgemm, P, other)
        found, wanted = fm.spgemm(P, other), fm.spgemm(a, other, sort_indices=True)
        for part in ("data", "indices", "indptr"):
            assert_same_bits(getattr(found, part), getattr(wanted, part))
    assert not runs(fm.spgemm, P, a)
    assert not runs(fm.spgemm, P, b, top_k=2)


def test_stored_winners_open(monkeypatch, runs, cache):
    monkeypatch.setattr(model, "hardware", lambda: "a test")
    cache.mkdir(0o700)
    (cache / "kernels-1").mkdir(0o700)
    for entry in (STORED / "kernels-1").iterdir():
        (cache / "kernels-1" / entry.name).write_bytes(entry.read_bytes())
    x, pickled = np.arange(3.0), (STORED / "plan-v2-written.pickle").read_bytes()
    for P in (pickle.loads(pickled), fm.tune(fm.spmv, sp.identity(3, format="csr"), x)):
        assert runs(fm.spmv, P, x)
        assert_same_bits(P @ x, x)


@pytest.mark.parametrize(
    ("bounds", "requests", "reason"),
    [({"rounds": 3}, 3, "the rounds ran out"), ({"tokens": 5000}, 2, "the tokens ran out")],
)
def test_bounds(bounds, requests, reason):
    agent = Scripted(*["no code " * 20] * 20)
    assert reason in fm.tune(fm.spmm, A, X, budget=600, agent=fm.Agent(agent, **bounds)).explain()
    assert len(agent.requests) == requests


def test_an_agent_that_hangs_is_left_behind():
    release = threading.Event()
    P = fm.tune(fm.spmm, A, X, budget=1, agent=lambda messages: release.wait())
    release.set()
    assert "the budget ran out" in P.explain()


def test_each_plan_gets_three_attempts():
    agent = Scripted(*[""] * 11)
    fm.tune(fm.spmm, A, X, budget=600, agent=agent)
    tasks = [messages[-1]["content"].split("\n")[-1].split(".")[0] for messages in agent.requests]
    assert tasks[1:8:3] == ["Write plan 1", "Write plan 2", "Try something else"]
    for messages in agent.requests:
        assert [m["role"] for m in messages] == ["system", *["user", "assistant"] * 3][
            : len(messages)
        ]


@pytest.mark.parametrize(
    ("fn", "operands", "agent", "reason"),
    [
        (fm.spmm, (A, X), lambda messages: 1 / 0, "the agent failed: ZeroDivisionError"),
        (fm.spmm, (A, X), lambda messages: None, "the agent returned NoneType"),
        (fm.spmm, (A, X.astype(np.float16)), never, "was not asked"),
        (fm.spmm, (sp.csr_array((3, 90)), X), never, "was not asked"),
        (fm.edge_dot, (A, features(601, 5), X), never, "was not asked"),
        (fm.spgemm, (A, sp.csr_array(([1.0], ([0], [0])), (90, 2**40))), never, "32-bit indices"),
    ],
)
def test_reasons(fn, operands, agent, reason):
    P = fm.tune(fn, *operands, budget=600, agent=agent)
    assert reason in pickle.loads(pickle.dumps(P)).explain()


def test_without_a_compiler_the_agent_is_not_asked(in_numpy):
    assert "no-such-compiler" in fm.tune(fm.spmm, A, X, agent=never).explain()


def test_a_bad_agent_is_refused():
    with pytest.raises(TypeError, match="the agent is of type str; expected a callable"):
        fm.tune(fm.spmm, A, X, agent="some-model")
    with pytest.raises(ValueError, match="rounds is 0"):
        fm.Agent(never, rounds=0)


KERNEL = "FM_KERNEL void kernel(int a) {}"


@pytest.mark.parametrize(
    "reply",
    [
        KERNEL,
        f"```cpp\r\n{KERNEL}\r\n```\r\n",
        f"Old:\n```c\nvoid kernel(void);\n```\nNew:\n```\n{KERNEL}\n```\nRun:\n```sh\nls\n```",
        f"<think>\n```c\nunfinished</think>\n```c\n{KERNEL}\n```",
    ],
)
def test_code_is_found_as_models_write_it(reply):
    assert loop.code_in(reply) == (KERNEL, "")


def test_nothing_else_loads_the_search_or_a_client():
    code = """
        import sys, numpy as np, scipy.sparse as sp, fusedmm as fm
        fm.tune(fm.spmm, sp.identity(3), np.ones(3))
        print([n for n in sys.modules if n.startswith(("openai", "fusedmm._tuning.search"))])
    """
    assert printed_by(code) == "[]"
