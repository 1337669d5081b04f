import os
import sys
from pathlib import Path

import hypothesis
import pytest

from fusedmm import _dispatch, _kernels
from fusedmm._backends.cpu.codegen import requests
from fusedmm._core import threads

# Guarded memory, the search and the GPU shim all need Linux.
collect_ignore = (
    [] if sys.platform == "linux" else ["kernels/test_bounds.py", "tuning/search", "backends/cuda"]
)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def _usable_instruction_sets():
    """Return the set that FUSEDMM_ISA forces, or else all that the CPU has and the build holds."""
    if os.environ.get("FUSEDMM_ISA"):
        return [_kernels.instruction_set]
    driver = _kernels.driver
    return [name for name in driver.cpu_instruction_sets() if name in driver.BUILT_SETS]


def _forget_kernels():
    _kernels.kernels_for.cache_clear()
    _kernels.products.cache_clear()
    for table in _dispatch.SCIPY_EXECUTABLES.values():
        table.clear()


@pytest.fixture(params=_usable_instruction_sets(), scope="module")
def isa(request):
    """Repeat the test on each instruction set that can run here."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_kernels, "instruction_set", request.param)
        _forget_kernels()
        yield request.param
    _forget_kernels()


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEDMM_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def in_numpy(monkeypatch):
    """Run edge functions as on a machine with no compiler, whose user has been warned."""
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(requests, "_has_warned", True)


@pytest.fixture(params=["compiled", "in_numpy"])
def compiled_or_not(request):
    if request.param == "in_numpy":
        request.getfixturevalue("in_numpy")


@pytest.fixture
def many_cores(monkeypatch):
    """Let `workers` start more threads than this machine has cores, whether or not they help."""
    monkeypatch.setattr(threads, "_MACHINE_CORES", 64)
    _kernels.driver.adapt_threads(False)
    yield
    _kernels.driver.adapt_threads(True)


@pytest.fixture
def real_graphs():
    if not os.environ.get("FUSEDMM_DATA"):
        pytest.skip("FUSEDMM_DATA names no folder of real graphs")
    return Path(os.environ["FUSEDMM_DATA"])
