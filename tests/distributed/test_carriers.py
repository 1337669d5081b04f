"""Where a tensor must lie to be sent, under each set of backends."""

import pytest

torch = pytest.importorskip("torch")
from fusedmm.distributed._halo import carrier_for  # noqa: E402


@pytest.mark.parametrize(
    ("backends", "from_cpu", "from_gpu"),
    [
        ("cpu:gloo,cuda:gloo", "cpu", "cpu"),
        ("cpu:gloo", "cpu", "cpu"),
        ("cuda:nccl", "cuda", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cuda:1"),
        ("cpu:mpi,cuda:mpi", "cpu", "cuda:1"),
    ],
)
def test_a_tensor_moves_only_if_its_backend_cannot_send_it(backends, from_cpu, from_gpu):
    found = [str(carrier_for(torch.device(each), backends)) for each in ("cpu", "cuda:1")]
    assert found == [from_cpu, from_gpu]
