import importlib.util

import pytest

collect_ignore_glob = []
if not importlib.util.find_spec("torch"):
    collect_ignore_glob = ["test_*.py"]
elif not importlib.util.find_spec("torch_geometric"):
    collect_ignore_glob = ["test_*layer*.py", "test_fusing.py", "test_loader.py", "test_*pyg*.py"]


@pytest.fixture(autouse=True)
def _seeded():
    importlib.import_module("torch").manual_seed(0)


@pytest.fixture
def interpreted(in_numpy, monkeypatch):
    """Fuse as if there were a compiler, but spare its time."""
    monkeypatch.setattr("fusedmm._backends.cpu.codegen.compiler.absence", lambda: "")
