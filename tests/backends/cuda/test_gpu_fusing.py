"""The table of layers and the back end's models, with fusing on the GPU switched on.

The shim compiles slowly, so it runs only a few, unless the slow tests are selected.
"""

import copy

import pytest
from gpu_support import IS_REAL

torch = pytest.importorskip("torch")
pytest.importorskip("torch_geometric")
import plain_models as models  # noqa: E402
from backend_support import same_as_eager  # noqa: E402
from fused_support import check, edges, fuse, leaf  # noqa: E402
from pyg_layers import LAYERS, Inputs  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402

from fusedmm.torch import _arrays  # noqa: E402

PARTS = 6  # which scripts/gpu runs side by side
ON_THE_SHIM = {"GCNConv", "GATv2Conv", "EdgeConv", "RGCNConv", "GAT", "DistMult", "dropout"}


def each_of(names):
    return pytest.mark.parametrize(
        "name",
        [
            pytest.param(
                name,
                id=f"part{number % PARTS}-{name}",
                marks=() if IS_REAL or name in ON_THE_SHIM else pytest.mark.slow,
            )
            for number, name in enumerate(names)
        ],
    )


@pytest.fixture
def moved(device, monkeypatch):
    """Switch fusing on, and give a function that moves tensors to the GPU as leaves."""
    monkeypatch.setattr(_arrays, "FUSES_ON_GPU", True)

    def move(tensor):
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

    return lambda given: tree_map_only(torch.Tensor, move, given)


@each_of(LAYERS)
def test_a_layer(device, moved, name):
    given = Inputs(edges(), 12, 8, torch.float64).of(name)
    check(LAYERS[name][0](8).to(device), *moved(given))


def _layer(kind, *shapes):
    return lambda: (kind(16), *(leaf(*shape) for shape in shapes), torch.randint(11, (2, 70)))


def _force_field(kind):
    def make():
        z, positions, edge_index, batch = models.molecules(2, cutoff=3)
        return kind(16, 2), z, positions.double().requires_grad_(), edge_index, batch, 2

    return make


def _decoder(relations):
    return lambda: (
        models.Decoder(12, 8, relations),
        *(torch.randint(count, (70,)) for count in (12, 12, 5)),
    )


MODELS = {
    **{kind.__name__: _force_field(kind) for kind in (models.EGNN, models.SchNet, models.PaiNN)},
    "EGNN layer": _layer(models.EGNNLayer, (12, 16), (12, 3)),
    "gated GCN": _layer(models.GatedGCNLayer, (12, 16), (70, 16)),
    "GAT": _layer(models.GATLayer, (12, 16)),
    "MeshGraphNet": _layer(models.MeshGraphNetLayer, (12, 16), (70, 16)),
    "DGCNN": _layer(models.EdgeConvLayer, (12, 16)),
    "dot product": _decoder(0),
    "DistMult": _decoder(5),
}


@each_of(MODELS)
def test_a_model(device, moved, name):
    model, *arguments = MODELS[name]()
    records = same_as_eager(model.to(device, torch.float64), *moved(arguments))
    assert any(record.fused for record in records)


@each_of(["dropout"])
def test_attention_drops_the_weights_that_it_would_on_the_cpu(device, moved, monkeypatch, name):
    given = leaf(12, 8), edges()
    layer = LAYERS["GATConv"][0](8).double()
    layer.dropout = 0.5

    def result(where, arguments):
        torch.manual_seed(1)
        return fuse(copy.deepcopy(layer).to(where))(*arguments).cpu()

    found = result(device, moved(given))
    monkeypatch.setattr("fusedmm._core.devices.is_gpu_tensor", lambda tensor: False)
    monkeypatch.setattr("fusedmm.pyg._prebuilt.is_ordinary", lambda value: False)
    torch.testing.assert_close(found, result("cpu", given))


@each_of(["GCNConv"])
def test_users_stay_on_pytorchs_code(device, name):
    x, edge_index = leaf(12, 16).to(device), edges().to(device)
    check(LAYERS[name][0](16).to(device), x, edge_index, reason="not on the CPU")
    model = models.GATLayer(16).to(device, torch.float64)
    assert not any(record.fused for record in same_as_eager(model, x, edge_index))
