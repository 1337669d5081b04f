"""fusedmm.distributed on real processes, which meet on the loopback address."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

pytest.importorskip("torch_geometric")
fd = pytest.importorskip("fusedmm.distributed")

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("ranks", "checks"),
    [
        (1, "kernels shards"),
        (2, "kernels training norms stored faults"),
        (2, "sums models dropout"),
        (3, "layers shards"),
    ],
)
def test_every_rank_agrees_with_one_process(tmp_path, ranks, checks):
    added = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(HERE.parent.parent / "examples")}
    command = [sys.executable, HERE / "on_ranks.py", str(ranks), tmp_path, *checks.split()]
    done = subprocess.run(
        command, env=os.environ | added, cwd=tmp_path, capture_output=True, timeout=600
    )
    assert done.returncode == 0, done.stderr.decode()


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
