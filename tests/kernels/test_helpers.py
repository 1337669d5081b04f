"""Helper threads: nobody waits for one that is away, and idle ones leave their cores."""

import concurrent.futures
import sys

import pytest
from support import assert_same_bits, matrix, needs_openmp, operands, printed_by

import fusedmm as fm
from fusedmm._core import threads

pytestmark = [
    needs_openmp,
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.skipif(threads.usable_cores() < 2, reason="needs two cores"),
]

WITH_A_HELPER = """
import ctypes, os, pathlib, signal, time, numpy as np, scipy.sparse as sp, fusedmm as fm
fm._kernels.driver.adapt_threads(False)
A, X = sp.csr_array(np.ones((300, 1000))), np.ones((1000, 32))

def threads():
    return set(map(int, os.listdir("/proc/self/task")))

def multiply():
    assert (fm.spmm(A, X, workers=2) == 1000).all()

def wait_until(is_so):
    while not is_so():
        time.sleep(0.001)

def is_asleep():
    return pathlib.Path(f"/proc/self/task/{helper}/stat").read_text().split()[2] == "S"

others = threads()
multiply()
(helper,) = threads() - others
"""


def test_no_call_waits_for_a_helper_that_is_stuck():
    stuck = """
wait_until(is_asleep)
libc = ctypes.CDLL(None)
libc.signal(signal.SIGUSR1, libc.pause)  # a handler that never returns
assert libc.tgkill(os.getpid(), helper, signal.SIGUSR1) == 0
for _ in range(50):
    multiply()
print(fm.spgemm(A, A.T, workers=2).sum(), fm.spmm(A.T, X[:300], workers=2).sum())
"""
    assert printed_by(WITH_A_HELPER + stuck) == "90000000.0 9600000.0"


def test_an_idle_helper_sleeps_then_leaves_and_comes_back():
    idle = """
wait_until(is_asleep)
wait_until(lambda: threads() == others)
multiply()
print(len(threads() - others))
"""
    assert printed_by(WITH_A_HELPER + idle) == "1"


def test_the_callers_affinity_stays_and_bounds_the_helpers():
    narrowed = """
allowed = os.sched_getaffinity(0)
for _ in range(50):
    multiply()
print(os.sched_getaffinity(0) == allowed, os.sched_getaffinity(helper) <= allowed)
"""
    setup = "import os; os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])"
    assert printed_by(setup + WITH_A_HELPER + narrowed) == "True True"


def test_pytorch_lends_its_own_team():
    pytest.importorskip("torch")
    code = """
        import os, time, numpy as np, scipy.sparse as sp, torch, fusedmm, fusedmm.torch as ft
        torch.set_num_threads(2)
        torch.ones(10**7).exp()
        idle = len(os.listdir("/proc/self/task"))
        P = fusedmm.plan(sp.csr_array(np.ones((300, 1000))))
        while len(os.listdir("/proc/self/task")) > idle:  # the pool that copied the matrix
            time.sleep(0.01)
        ft.spmm(P, torch.ones(1000, 32))
        runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
        print(len(os.listdir("/proc/self/task")) - idle, len(runtimes))
    """
    started, runtimes = map(int, printed_by(code).split())
    assert started < runtimes  # a wheel brings a runtime of its own


@pytest.mark.usefixtures("many_cores")
def test_short_runs_of_changing_size_from_several_callers():
    """Late helpers of one run meet the next, which may have fewer threads."""
    cases = [matrix([9] * rows, 500) for rows in (1500, 2500, 6000)]
    Y = operands(cases[0], 16)[1]
    wanted = [fm.spmm(A, Y, workers=1) for A in cases]

    def multiply_many(caller):
        for turn in range(caller, caller + 600):
            assert_same_bits(fm.spmm(cases[turn % 3], Y, workers=2 + turn % 7), wanted[turn % 3])

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(multiply_many, range(3)))
