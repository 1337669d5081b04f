import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch_geometric") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _seeded():
    importlib.import_module("torch").manual_seed(0)


@pytest.fixture(autouse=True)
def _at_any_size(request, monkeypatch):
    """Fuse the tests' small graphs too, unless a test is about the sizes."""
    if "real_sizes" not in request.fixturenames:
        costs = importlib.import_module("fusedmm.pyg._costs")
        monkeypatch.setattr(costs, "LEAST_VALUES", dict.fromkeys(costs.LEAST_VALUES, 0))
        monkeypatch.setattr(costs, "LEAST_EDGES", 2)


@pytest.fixture
def real_sizes():
    pass
