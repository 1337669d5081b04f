import pytest
from gpu_support import IS_REAL

from fusedmm._core import devices


@pytest.fixture
def device(monkeypatch):
    """Where tensors go. On the shim they stay on the CPU, and are taken for a GPU's."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    if IS_REAL:
        return "cuda"
    stream = type("Stream", (), {"cuda_stream": 77})
    monkeypatch.setattr(devices, "is_gpu_tensor", lambda tensor: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda number: stream)
    return "cpu"
