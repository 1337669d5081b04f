"""Whole steps under the back end of ``torch.compile``, beside eager PyTorch and Inductor."""

import json
import os
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

import plain_steps  # noqa: E402
from plain_steps import CASES, Steps  # noqa: E402

FAULTS = "" if os.environ.get("MALLOC_MMAP_MAX_") == "0" else ", with page faults"


@pytest.mark.filterwarnings("ignore")  # PyTorch's and the packages' own
@pytest.mark.parametrize("name", CASES)
def test_a_step(race, name):
    case = CASES[name]
    torch.compiler.reset()
    torch.manual_seed(0)
    model = case.model()
    ours, others = Steps(case, model, "fusedmm"), {"eager": Steps(case, model, None)}
    if case.work != "training on forces":  # Inductor has no second derivatives
        others["Inductor"] = Steps(case, model, "inductor")
    for _ in range(3):  # which also compiles for changing sizes
        found, wanted, *_ = (steps().item() for steps in (ours, *others.values()))
        assert found == pytest.approx(wanted, rel=1e-2)
    race(f"back end{FAULTS}", name, ours, others, turns=25 if case.is_dynamic else 5)


@pytest.mark.parametrize("name", plain_steps.TIMED_FIRST)
def test_the_first_steps(benchmark, name, tmp_path):
    def measure():
        variables = os.environ | {"FUSEDMM_CACHE_DIR": str(tmp_path)}
        command = sys.executable, plain_steps.__file__, name
        finished = subprocess.run(command, env=variables, capture_output=True, check=True)
        return json.loads(finished.stdout)

    CASES[name].batches()  # which skips the test if its data is missing
    first, later = benchmark.pedantic(lambda: (measure(), measure()))
    benchmark.extra_info.update(work="first steps", case=name, first=first, later=later)
