import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch_geometric") else ["test_*.py"]

# PyTorch's and PyG's notes on their own code.
_HARMLESS = ("Sparse CSR tensor support is in beta", "Sparse invariant checks", "`torch.jit.script")


def pytest_configure(config):
    for start in _HARMLESS:
        config.addinivalue_line("filterwarnings", f"ignore:{start}")


@pytest.fixture(autouse=True)
def _seeded():
    importlib.import_module("torch").manual_seed(0)
