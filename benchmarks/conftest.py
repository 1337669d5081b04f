import contextlib
import importlib.metadata
import statistics

import pytest

from fusedmm import _kernels
from fusedmm._core import threads
from fusedmm._core.timing import Contender, take_turns, wait_for_quiet


@pytest.fixture
def race(benchmark):
    """Time `ours` under pytest-benchmark, with a turn of every other contender before each round.

    A round repeats a short call, so read seconds per call from `extra_info`, not from the stats.
    One call of `ours` may do the work of several calls of the others: that many `shares`.
    """

    def run(work, case, ours, others, turns=5, shares=1):
        contenders = {name: Contender(call) for name, call in others.items()}
        mine = Contender(ours)

        def others_first():
            take_turns(contenders)
            wait_for_quiet()

        benchmark.group = work
        benchmark.pedantic(mine.take_turn, setup=others_first, rounds=turns)
        benchmark.extra_info.update(
            work=work,
            case=case,
            seconds=mine.median / shares,
            ratios={
                name: other.median * shares / mine.median for name, other in contenders.items()
            },
            paired_ratios={
                name: statistics.median(
                    theirs * shares / own
                    for theirs, own in zip(other.seconds, mine.seconds, strict=True)
                )
                for name, other in contenders.items()
            },
        )

    return run


def pytest_benchmark_update_machine_info(config, machine_info):
    versions = {}
    peers = "mkl", "torch", "torch-geometric", "dgl", "python-graphblas", "sparse-dot-topn"
    for package in ("numpy", "scipy", "pandas", "scikit-learn", "sp-matmul-rs", *peers):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    machine_info["fusedmm"] = {
        "cpu": machine_info["cpu"].get("brand_raw", machine_info["machine"]),
        "instruction_set": _kernels.instruction_set,
        "threads": threads.default_threads(),
        "versions": versions,
    }


def pytest_addoption(parser):
    parser.addoption(
        "--peers",
        type=lambda text: text.split(","),
        help="time only these peers, such as SciPy,MKL,PyTorch,DGL",
    )
