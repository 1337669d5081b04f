import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch_geometric") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _seeded():
    importlib.import_module("torch").manual_seed(0)


@pytest.fixture
def interpreted(in_numpy, monkeypatch):
    """Fuse as if there were a compiler, but spare its time."""
    monkeypatch.setattr("fusedmm._backends.cpu.codegen.compiler.absence", lambda: "")
