"""fusedmm.distributed on real processes, which meet on the loopback address."""

import json
import multiprocessing

import numpy as np
import pytest
import scipy.sparse as sp

torch = pytest.importorskip("torch")
pytest.importorskip("torch_geometric")
fd = pytest.importorskip("fusedmm.distributed")
import on_ranks  # noqa: E402


@pytest.mark.parametrize(
    ("check", "ranks"),
    [
        ("kernels", 1),
        ("kernels", 2),
        ("layers", 3),
        ("norms", 2),
        ("sums", 2),
        ("models", 2),
        ("dropout", 2),
        ("training", 2),
        ("shards", 1),
        ("shards", 3),
        ("stored", 2),
        ("headers", 2),
        ("faults", 2),
    ],
)
def test_on_every_rank(tmp_path, check, ranks):
    # Importing PyTorch is most of what starting a rank costs, so one server does it for all.
    multiprocessing.set_forkserver_preload(["fusedmm.pyg", "fusedmm.distributed", "pytest"])
    torch.multiprocessing.start_processes(
        on_ranks.on_rank, (ranks, tmp_path, check), ranks, daemon=True, start_method="forkserver"
    )


def test_an_interrupted_save_keeps_the_earlier_shards(tmp_path, monkeypatch):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    fd.save_shards(sp.eye_array(4), tmp_path, 2)
    monkeypatch.setattr(json, "dumps", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fd.save_shards(sp.eye_array(6), tmp_path, 2)
    assert [len(fd._shards.load(tmp_path, part, 2)[0].vertices) for part in (0, 1)] == [2, 2]


def test_a_shard_with_a_changed_length_is_refused(tmp_path):
    fd.save_shards(sp.eye_array(9000), tmp_path, 1)
    (path,) = tmp_path.glob("*.npz")
    path.write_bytes(path.read_bytes().replace(b"(9000,)", b"(8000,)"))
    with pytest.raises(ValueError, match="damaged"):
        fd._shards.load(tmp_path, 0, 1)


def test_errors_without_a_group(tmp_path):
    with pytest.raises(RuntimeError, match="init_process_group"):
        fd.distribute(sp.eye_array(4))
    with pytest.raises(ValueError, match="expected a square matrix"):
        fd.save_shards(sp.eye_array(4, 5), tmp_path, 2)
    with pytest.raises(ValueError, match="num_nodes is 5; expected A's 4"):
        fd.save_shards(sp.eye_array(4), tmp_path, 2, num_nodes=5)
    with pytest.raises(TypeError, match="owners has dtype float64"):
        fd.save_shards(sp.eye_array(4), tmp_path, 2, np.zeros(4))
    (tmp_path / "shards.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="later fusedmm"):
        fd._shards.load(tmp_path, 0, 2)
