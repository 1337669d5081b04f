"""A fused model and an embedding that a release stored.

The other samples in stored/ are opened by the tests of the code that reads them.
"""

import pickle

import numpy as np
import pytest
from support import STORED

from fusedmm import _cli


def test_a_fused_model_pickled_in_format_1_opens_fused():
    pytest.importorskip("torch_geometric")
    import torch
    import torch_geometric

    import fusedmm.pyg as fp

    stored = pickle.loads((STORED / "fused-model-v1.pickle").read_bytes())
    model, x, edge_index = stored["model"], stored["x"], stored["edge_index"]
    assert [type(layer) for layer in model] == [torch_geometric.nn.SAGEConv, fp.GCNConv]
    assert [record.fused for record in fp.report(model)] == [True, True]

    # A call that is declined replaces the stored outcome, so the next report is a new one.
    model[0](x, edge_index)
    assert fp.report(model)[0].fused is False
    hidden = model[0](x, edge_index.repeat(1, 10_000))
    out = model[1](hidden, edge_index[:, :0])  # it has cached the graph
    assert [record.fused for record in fp.report(model)] == [True, True]
    torch.testing.assert_close((hidden, out), (stored["hidden"], stored["out"]))


def test_an_embedding_in_format_1_opens_and_has_the_layout_that_embed_writes(tmp_path):
    graph, written = tmp_path / "graph.csv", tmp_path / "embedding.npz"
    graph.write_text("source,target\nNew York,007\n007,é\né,New York\né,d\n", "utf-8")
    assert _cli.main(["embed", str(graph), "-o", str(written), "--dim=2", "--epochs=5"]) == 0

    with np.load(STORED / "embedding-v1.npz") as stored, np.load(written) as now:
        assert stored["version"] == now["version"] == 1
        assert stored["nodes"].tolist() == now["nodes"].tolist() == ["New York", "007", "é", "d"]
        assert stored["embedding"].shape == now["embedding"].shape == (4, 2)
        assert stored["embedding"].dtype == now["embedding"].dtype == np.float32
