"""Every layer under `fuse` beside PyG's own: on large graphs and on small ones."""

import copy
import functools
import json
import os
import subprocess
import sys
import warnings

import pytest
import suite

pytest.importorskip("torch_geometric")

import fused_layers
import layers
import molecule_nets
import torch
import torch_geometric
from fused_layers import LAYERS, WIDTH, Inputs, step

import fusedmm.pyg

each_layer = pytest.mark.parametrize("name", LAYERS)
# PyG stores a matrix for each edge in these, so they get a sixteenth of the edges.
TOO_LARGE_FOR_PYG = ("FastRGCNConv", "RGATConv")
WITH_MEMORY = ("GATv2Conv, edge features", "GINEConv", "Gated, a layer of your own")


def on_csr(layer, arguments, inputs):
    """PyG's step on an adjacency, for a layer that has a path for one."""
    matrix = layers.as_csr(inputs.edges, inputs.nodes)
    given = [matrix if each is inputs.edges else each for each in arguments]
    if not any(getattr(module, "fuse", False) for module in layer.modules()):
        return {}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            step(layer, given)
    except (RuntimeError, NotImplementedError, ValueError, AssertionError, IndexError):
        return {}
    return {"PyG on CSR": lambda: step(layer, given)}


@each_layer
@pytest.mark.parametrize("graph", ["tolokers", "blogcatalog"])
def test_a_step(race, graph, name):
    inputs = fused_layers.inputs_on(graph, 16 if name in TOO_LARGE_FOR_PYG else 1)
    (ours, theirs), given = fused_layers.pair(name), inputs.of(name)
    found, wanted = step(ours, given), step(theirs, given)
    assert all(record.fused for record in fusedmm.pyg.report(ours))
    scale = max(tensor.norm() for tensor in wanted)
    for mine, other in zip(found, wanted, strict=True):
        assert (mine - other).norm() <= 1e-2 * other.norm() + 1e-5 * scale
    others = {"PyG": lambda: step(theirs, given), **on_csr(theirs, given, inputs)}
    race(f"fused layer{layers.FAULTS}", f"{name}; {graph}", lambda: step(ours, given), others)


def with_new_edges(inputs, name):
    return [
        each.clone()
        if each is inputs.edges
        else {key: edges.clone() for key, edges in each.items()}
        if each is inputs.by_relation
        else each
        for each in inputs.of(name)
    ]


@each_layer
def test_a_batch_of_molecules(race, name):
    (ours, theirs), inputs = fused_layers.pair(name), Inputs(fused_layers.molecules(32), 800, WIDTH)
    others = {"PyG": lambda: step(theirs, with_new_edges(inputs, name))}
    race("molecules", name, lambda: step(ours, with_new_edges(inputs, name)), others, turns=9)


@each_layer
def test_one_molecule(race, name):
    (ours, theirs), inputs = fused_layers.pair(name), Inputs(fused_layers.molecules(1), 25, WIDTH)
    ours.eval(), theirs.eval()
    with torch.no_grad():
        others = {"PyG": lambda: theirs(*with_new_edges(inputs, name))}
        race("one molecule", name, lambda: ours(*with_new_edges(inputs, name)), others, turns=9)


@each_layer
@pytest.mark.filterwarnings("ignore")  # Dynamo's notes on PyG's code
@pytest.mark.parametrize("size", ["layer", "molecule"])
def test_the_back_end_beside_fuse(race, size, name):
    torch.compiler.reset()
    fused, plain = fused_layers.pair(name)
    compiled = torch.compile(plain, backend="fusedmm")
    if size == "layer":
        given = fused_layers.inputs_on("tolokers", 16 if name in TOO_LARGE_FOR_PYG else 1).of(name)
        ours, theirs = (functools.partial(step, layer, given) for layer in (compiled, fused))
    else:
        given = Inputs(fused_layers.molecules(1), 25, WIDTH).of(name)
        ours, theirs = (
            functools.partial(torch.no_grad()(layer.eval()), *given) for layer in (compiled, fused)
        )
    ours()
    race(f"{size} under the back end", name, ours, {"fuse": theirs})


def race_training(race, work, case, model, arguments, turns):
    ours = fusedmm.pyg.fuse(copy.deepcopy(model))
    torch.testing.assert_close(ours(*arguments()), model(*arguments()), rtol=1e-3, atol=1e-3)
    mine, theirs = (molecule_nets.training_step(each, arguments) for each in (ours, model))
    race(work, case, mine, {"PyG": theirs}, turns)


@pytest.mark.parametrize("width", [64, 128, 300])
@pytest.mark.parametrize("count", [128, 256])
@pytest.mark.parametrize("kind", ["GINE", "GAT"])
def test_a_network_on_molecules(race, kind, count, width):
    model, batch = molecule_nets.Net(kind, width), molecule_nets.batch_of(count)
    case = f"{count} molecules, width {width}"
    race_training(race, f"{kind} on molecules", case, model, lambda: [*map(torch.clone, batch)], 25)


@pytest.mark.parametrize("form", [{}, {"num_bases": 30}, {"num_blocks": 4}, {"num_blocks": 16}])
@pytest.mark.parametrize("draws", ["uniform", "skewed"])
def test_typed_edges(race, draws, form):
    def drawn(count, skew):
        weights = torch.arange(1.0, count + 1) ** (-skew if draws == "skewed" else 0)
        return torch.multinomial(weights, 540_000, replacement=True)

    x, edge_index = torch.randn(14_500, WIDTH), torch.stack([drawn(14_500, 0.6) for _ in "ij"])
    given = [x.requires_grad_(), edge_index, drawn(474, 1)]
    case = ", ".join([draws, *(f"{name}={count}" for name, count in form.items())])
    model = torch_geometric.nn.RGCNConv(WIDTH, WIDTH, 474, **form)
    race_training(race, "typed edges", case, model, lambda: given, 5)


@pytest.mark.parametrize("name", [*WITH_MEMORY, "GATConv", "PNAConv", "DNAConv"])
def test_memory_and_the_first_call(benchmark, name, tmp_path):
    suite.graph("tolokers")

    def measure(kind):
        command = sys.executable, fused_layers.__file__, name, kind
        variables = {key: each for key, each in os.environ.items() if not key.startswith("MALLOC_")}
        variables["FUSEDMM_CACHE_DIR"] = str(tmp_path)  # and freed memory must not count
        return json.loads(
            subprocess.run(command, env=variables, capture_output=True, check=True).stdout
        )

    first, later, theirs = benchmark.pedantic(lambda: [*map(measure, ("fused", "fused", "PyG"))])
    benchmark.extra_info.update(
        work="first call",
        case=name,
        first=first["first"],
        later=later["first"],
        second=later["second"],
        extra_bytes={"fusedmm": later["bytes"], "PyG": theirs["bytes"]},
    )


def test_edge_features_on_tolokers(benchmark):
    import edge_features

    endings = ".npz", ".features.npz", ".labels.npy", ".split.npz"
    paths = (suite.data_file(f"tolokers{ending}") for ending in endings)
    data = edge_features.from_files(*paths, has_counts=False)
    outcomes = benchmark.pedantic(
        lambda: {name: edge_features.train(data, name == "fused", 60) for name in ("fused", "PyG")}
    )
    benchmark.extra_info.update(work="edge features", case="tolokers", outcomes=outcomes)
    assert outcomes["fused"][0] >= outcomes["PyG"][0] - 0.01
