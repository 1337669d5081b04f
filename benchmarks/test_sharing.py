"""Default threads beside workers=1, where other threads or processes want the cores too."""

import concurrent.futures
import functools
import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
import suite

import fusedmm as fm
from fusedmm._bench.inputs import random_inputs
from fusedmm._core.threads import default_threads
from fusedmm._core.timing import race as medians

BATCH_S = 0.3  # many time slices, so that a batch's time is a mean over all that befalls a call
CASES = [
    "spmv, wang4",
    "spmv, wave",
    "spmm, pubmed",
    "spmm, dblp-2010",
    "sigmoid, blogcatalog",
    "spgemm, wang4",
]


@functools.cache
def kernel(case):
    work, name = case.split(", ")
    A, inputs = suite.matrix(name), random_inputs(suite.graph(name), 32)
    return {
        "spmv": functools.partial(fm.spmv, fm.plan(A), np.ones(A.shape[1])),
        "spmm": functools.partial(fm.spmm, inputs.A, inputs.Y),
        "sigmoid": functools.partial(fm.fusedmm, inputs.A, inputs.X, inputs.Y, "sigmoid"),
        "spgemm": functools.partial(fm.spgemm, A, A),
    }[work]


def repeat(case, calls, workers):
    for _ in range(calls):
        kernel(case)(workers=workers)


def between_blas_calls(case, calls, workers):
    dense = np.ones((200, 200))
    for _ in range(calls):
        kernel(case)(workers=workers)
        dense @ dense


@pytest.fixture(params=["between BLAS calls", "busy process", "thread pool", "process pool"])
def setting(request):
    """Its name, and a function like `repeat` that runs in it."""
    cores = default_threads()
    if request.param == "between BLAS calls":
        yield request.param, between_blas_calls
    elif request.param == "busy process":
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            yield request.param, repeat
            neighbour.kill()
    else:
        if request.param == "thread pool":
            pool = concurrent.futures.ThreadPoolExecutor(cores)
        else:
            context = multiprocessing.get_context("spawn")  # a forked child would use one thread
            pool = concurrent.futures.ProcessPoolExecutor(cores, context)

        def on_every_core(*arguments):
            for future in [pool.submit(repeat, *arguments) for _ in range(cores)]:
                future.result()

        with pool:
            yield request.param, on_every_core


@pytest.mark.parametrize("case", CASES)
def test_sharing(race, setting, case):
    name, run = setting
    calls = round(BATCH_S / medians({"": lambda: kernel(case)(workers=1)})[""])
    run(case, calls, 1)
    race(name, case, lambda: run(case, calls, None), {"workers=1": lambda: run(case, calls, 1)})
