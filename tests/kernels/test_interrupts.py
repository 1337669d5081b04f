"""A signal handler that raises, as Ctrl-C's does, stops a call in its middle."""

import contextlib
import signal
import threading
import time

import numpy as np
import pytest
import scipy.sparse as sp
from support import assert_same_bits, features, matrix

import fusedmm as fm

each_team = pytest.mark.parametrize("workers", [1, 3])
pytestmark = pytest.mark.usefixtures("many_cores")


@contextlib.contextmanager
def alarm(handler):
    """It rings once the process has worked for a while, however busy the machine is."""
    due, cancelled = time.process_time() + 0.2, threading.Event()

    def ring():
        while not cancelled.wait(0.01):
            if time.process_time() > due:
                signal.raise_signal(signal.SIGINT)
                return

    before, clock = signal.signal(signal.SIGINT, handler), threading.Thread(target=ring)
    clock.start()
    try:
        yield
    finally:
        cancelled.set()
        clock.join()
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def ctrl_c():
    with alarm(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        yield


def repeated_edges(rows, length, columns=1):
    """Much work in little memory."""
    indptr, indices = np.arange(rows + 1) * length, np.zeros(rows * length, np.int32)
    return sp.csr_array((np.ones(len(indices), np.float32), indices, indptr), (rows, columns))


@each_team
@pytest.mark.parametrize("kernel", ["spmm", "sigmoid", "attention"])
def test_a_kernel_stops_and_its_plan_stays_usable(kernel, workers):
    P, X = fm.plan(repeated_edges(200, 50_000, 200)), np.ones((200, 2**16), np.float32)
    call = {
        "spmm": lambda X, **options: fm.spmm(P, X, **options),
        "sigmoid": lambda X, **options: fm.fusedmm(P, X, X, "sigmoid", **options),
        "attention": lambda X, **options: fm.attention(P, X, X, X, **options),
    }[kernel]
    narrow, out = X[:, :8], np.zeros_like(X)
    wanted = call(narrow)
    with ctrl_c():
        call(X, out=out, workers=workers)
    assert not out.all()
    assert (X == 1).all()
    assert_same_bits(call(narrow, workers=workers), wanted)


@each_team
@pytest.mark.parametrize("rows", [1, 2000])
@pytest.mark.parametrize("columns", [10**6, 2**40], ids=["by column", "hashed"])
@pytest.mark.parametrize("options", [{"top_k": 300}, {"threshold": -1}], ids=str)
def test_spgemm_stops_even_within_a_row(rows, columns, options, workers):
    A = repeated_edges(rows, 2_000_000 // rows)
    B = sp.csr_array((np.ones(10**6, np.float32), np.arange(10**6), [0, 10**6]), (1, columns))
    with ctrl_c():  # or it would take the better part of an hour
        fm.spgemm(A, B, **options, workers=workers)
    assert fm.spgemm(A[:1, :], B[:, :5], workers=workers).sum() == 5 * A.indptr[1]


@each_team
def test_an_edge_function_stops(workers):
    A, x, W = repeated_edges(100, 20_000, 100), features(100, 1024), features(1024, 1024)

    def call(A, out=None):
        operands = fm.rows(x), fm.cols(x), W
        return fm.aggregate(
            A, lambda u, v, W: np.tanh(u * v @ W), *operands, out=out, workers=workers
        )

    few, out = matrix([2] * 100, 100), np.full((100, 1024), np.nan, np.float32)
    wanted = call(few)
    with ctrl_c():
        call(A, out)
    assert np.isnan(out).any()
    assert_same_bits(call(few), wanted)


@each_team
def test_a_handler_that_returns_may_call_a_kernel_and_changes_nothing(workers):
    A, X, seen = repeated_edges(100, 20_000), np.ones((1, 2**13), np.float32), []
    small = matrix([30] * 3000, 50)

    def handler(number, frame):
        seen.append(fm.spmm(small, features(50, 32), workers=workers))

    with alarm(handler):
        while not seen:
            assert (fm.spmm(A, X, workers=workers) == 20_000).all()
    assert_same_bits(seen[0], fm.spmm(small, features(50, 32)))


def test_a_call_on_another_thread_goes_on():
    A, X, found = repeated_edges(100, 20_000), np.ones((1, 2**14), np.float32), []
    done = threading.Event()

    def multiply():
        found.append(fm.spmm(A, X, workers=2))
        done.set()

    with ctrl_c():
        threading.Thread(target=multiply).start()
        while True:
            pass
    done.wait()
    assert (found[0] == 20_000).all()
