import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch_geometric") else ["test_*.py"]


@pytest.fixture(autouse=True)
def _seeded():
    importlib.import_module("torch").manual_seed(0)
