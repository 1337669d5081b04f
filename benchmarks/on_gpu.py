"""Times the CUDA back end beside cuSPARSE, PyTorch and PyG, and writes JSON. scripts/gpu runs it.

Times are the device's, from CUDA events, with the launches queued beforehand. Beside each is
the wall time of a call, which includes the host's work.
"""

import argparse
import functools
import importlib
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import families
import layers
import numpy as np
import suite
import torch
from plans import forced

import fusedmm as fm
from fusedmm._backends.cuda import candidates, cusparse, matrices
from fusedmm._backends.cuda.device import Caller, cupy, wait
from fusedmm._backends.cuda.timing import EventTimer
from fusedmm._bench.inputs import random_inputs
from fusedmm._io.writing import replacing
from fusedmm._planning.strategies import Mapping

Case = dict[str, Any]

DEVICE = "cuda"
WIDTHS = (8, 32, 128, 256)
_TURNS = 5
_STAND_INS = {
    "power law": families.FITTED["power law, small and dense"],
    "stencil": families.FITTED["stencil, 3 unknowns"],
    "banded": families.FITTED["banded"],
}


def wall_seconds(call: Callable[[], object]) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(_TURNS):
        call()
    wait()
    return (time.perf_counter() - start) / _TURNS


def race(calls: dict[str, Callable[[], object]]) -> Case:
    caller = Caller([cupy.zeros(1)])  # the default stream, which is PyTorch's too
    timers = {name: EventTimer(caller, call) for name, call in calls.items()}
    for _ in range(_TURNS):
        for timer in timers.values():
            timer.take_turn()
    return {
        "seconds": {name: timer.median for name, timer in timers.items()},
        "wall_seconds": {name: wall_seconds(call) for name, call in calls.items()},
    }


def check(found: Any, wanted: Any) -> None:
    found, wanted = (torch.from_dlpack(each) for each in (found, wanted))
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-3 * float(wanted.abs().max()))


def product(A: Any, X: np.ndarray) -> Case:
    """`tuned` may be cuSPARSE itself; `own` is the best of our kernels, and `untuned` the usual."""
    x, start = cupy.asarray(X), time.perf_counter()
    tuned = fm.tune(fm.spmm, A, x, budget=5)
    tuning_seconds, (record,) = time.perf_counter() - start, tuned._state.choices.records.values()
    trials = sorted((t for t in record.trials if t.seconds), key=lambda trial: trial.seconds)
    own = next(trial.strategy for trial in trials if not trial.strategy.cusparse)
    plans = {"tuned": tuned, "own": forced(tuned, own), "untuned": forced(tuned, Mapping())}
    calls = {name: functools.partial(fm.spmm, P, x) for name, P in plans.items()}
    caller = Caller([x])
    on_gpu = matrices.as_matrix(caller, tuned)

    def by_cusparse(algorithm: int) -> Any:
        out = caller.empty((A.shape[0], *X.shape[1:]), X.dtype)
        return out.array if cusparse.multiply(on_gpu, caller.view(x), out, algorithm) else None

    for algorithm in (1, 2, 3):
        if (wanted := by_cusparse(algorithm)) is not None:
            calls[f"cuSPARSE {algorithm}"] = functools.partial(by_cusparse, algorithm)
            check(calls["own"](), wanted)
    return {**race(calls), "choice": str(record.choice), "tuning_seconds": tuning_seconds}


def sparse_product(A: Any) -> Case:
    csr_matrix = importlib.import_module("cupyx.scipy.sparse").csr_matrix
    pair = A, A if A.shape[0] == A.shape[1] else A.T.tocsr()
    a, b = (
        csr_matrix(tuple(map(cupy.asarray, (M.data, M.indices, M.indptr))), shape=M.shape)
        for M in pair
    )
    plans = {"own": fm.plan(A), "tuned": fm.tune(fm.spgemm, A, b, sort_indices=True, budget=5)}
    calls = {
        name: functools.partial(fm.spgemm, P, b, sort_indices=True) for name, P in plans.items()
    }
    check(calls["own"]().data, (a @ b).data)
    return race({**calls, "cuSPARSE": lambda: a @ b})


def fused(A: Any, X: np.ndarray, work: str) -> Case:
    x = torch.tensor(X, device=DEVICE)
    indptr, indices, values = (
        torch.tensor(a, device=DEVICE) for a in (A.indptr, A.indices, A.data)
    )
    rows = torch.repeat_interleave(indptr.diff().long())

    def csr(data: torch.Tensor) -> torch.Tensor:
        return torch.sparse_csr_tensor(indptr, indices, data, A.shape)

    def unfused() -> torch.Tensor:
        scores = torch.sparse.sampled_addmm(csr(values), x, x.T, beta=0).values()
        if work == "sigmoid":
            return csr(values * scores.sigmoid()) @ x
        scores = scores * X.shape[1] ** -0.5
        top = x.new_zeros(len(x)).scatter_reduce(0, rows, scores, "amax", include_self=False)
        powers = (scores - top[rows]).exp()
        return csr(powers / torch.zeros_like(top).index_add(0, rows, powers)[rows]) @ x

    fn, operands = (fm.fusedmm, (x, x, work)) if work == "sigmoid" else (fm.attention, (x, x, x))
    own = functools.partial(fn, fm.tune(fn, A, *operands, budget=1), *operands)
    check(own(), unfused())
    return race({"own": own, "PyTorch": unfused})


def _extra_bytes(call: Callable[[], object]) -> int:
    """From both libraries' pools."""
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() + pool.total_bytes()
    call()
    return torch.cuda.max_memory_allocated() + pool.total_bytes() - before


def gat_step(A: Any) -> Case:
    edge_index = torch.tensor(np.stack(A.nonzero()[::-1]), device=DEVICE).long()
    calls = {}
    for name, library in (("own", "fusedmm"), ("PyG", "PyG")):
        step = layers.Step(library, "GATConv", A.shape[0], DEVICE)
        calls[name] = functools.partial(step, edge_index)
    torch.ones(8, 8, device=DEVICE).matrix_power(2)  # cuBLAS's workspace is nobody's
    memory = {name: _extra_bytes(call) for name, call in calls.items()}
    check(calls["own"]()[1], calls["PyG"]()[1])
    return {**race(calls), "extra_bytes": memory}


Cases = Iterator[tuple[str, str, int, Callable[[], Case]]]  # work, matrix, width, how to measure


def loaders(names: tuple[str, ...]) -> dict[str, Callable[[], Any]]:
    has_data = bool(os.environ.get("FUSEDMM_DATA"))
    tracers = {} if has_data else {name: functools.cache(f) for name, f in _STAND_INS.items()}
    present = (name for name in names if has_data or name in suite.GENERATED)
    return tracers | {name: functools.partial(suite.graph, name) for name in present}


def measured_on(load: Callable[[], Any], work: str, width: int) -> Case:
    """Load the matrix only now, so that a missing file ends just this case."""
    inputs = random_inputs(load(), width)
    if work == "spmm":
        return product(inputs.A, inputs.Y)
    if work in ("sigmoid", "attention"):
        return fused(inputs.A, inputs.Y, work)
    A = inputs.A.astype(np.float64)
    A.data += 0.5
    return product(A, np.ones(A.shape[1])) if work == "spmv" else sparse_product(A)


def headline_cases() -> Cases:
    """SpMM, SpMV and SpGEMM beside cuSPARSE, in turns, so that a short run has some of each."""

    def spmm() -> Cases:
        for name, load in loaders(suite.GRAPHS).items():
            for width in sorted({*WIDTHS} & {*suite.WIDTHS}):
                yield "spmm", name, width, functools.partial(measured_on, load, "spmm", width)

    def others() -> Cases:
        for name, load in loaders(suite.MATRICES).items():
            yield "spmv", name, 1, functools.partial(measured_on, load, "spmv", 1)
            if name != "cnr-2000":
                yield "spgemm", name, 0, functools.partial(measured_on, load, "spgemm", 1)

    yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(spmm(), others())))


def other_cases() -> Cases:
    graphs = loaders(suite.GRAPHS)
    social = "blogcatalog" if "blogcatalog" in graphs else "power law"
    yield "GAT step", social, layers.FEATURES, lambda: gat_step(graphs[social]())
    for name, load in graphs.items():
        for width in WIDTHS:
            for work in ("sigmoid", "attention") if width in suite.WIDTHS else ("spmm",):
                yield work, name, width, functools.partial(measured_on, load, work, width)


def summary(measured: list[Case]) -> dict[str, dict[str, float]]:
    """The fastest peer's time over each of ours."""
    ratios: dict[str, list[float]] = {}
    for case in measured:
        seconds = case.get("seconds", {})
        ours = [name for name in seconds if name in ("tuned", "own", "untuned")]
        peers = [seconds[other] for other in seconds if other not in ours]
        for name in ours if peers else ():
            ratios.setdefault(f"{case['work']}, {name}", []).append(min(peers) / seconds[name])
    return {
        name: {"mean": statistics.geometric_mean(each), "worst": min(each), "cases": len(each)}
        for name, each in ratios.items()
    }


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("part", nargs="?", choices=["headline", "rest"], help="by default, both")
    options = parser.parse_args(arguments)
    report = {
        "gpu": candidates.hardware(0),
        "has_real_matrices": bool(os.environ.get("FUSEDMM_DATA")),
    }
    measured: list[Case] = []

    def write(is_complete: bool) -> None:
        found = {"is_complete": is_complete, "summary": summary(measured), "cases": measured}
        with replacing(options.output) as file:  # a time-out may come at any moment
            file.write(json.dumps(report | found, indent=1).encode())

    parts = {"headline": [headline_cases], "rest": [other_cases]}.get(
        options.part, [headline_cases, other_cases]
    )
    for work, name, width, measure in (case for part in parts for case in part()):
        try:
            outcome = measure()
        except Exception as error:  # a peer may run out of memory; the other cases still count
            outcome = {"error": repr(error)[:500]}
        measured.append({"work": work, "matrix": name, "width": width, **outcome})
        write(is_complete=False)  # in case time runs out
        print(measured[-1], flush=True)
    write(is_complete=True)
    print(json.dumps(summary(measured), indent=1))
    return int(any("error" in case for case in measured))


if __name__ == "__main__":
    raise SystemExit(main())
