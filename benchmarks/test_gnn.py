"""fusedmm.pyg beside PyG: single layers, their memory, and training on Cora."""

import itertools
import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import suite

pytest.importorskip("torch_geometric")

import layers
import torch

GRAPHS = ("blogcatalog", "dblp-2010")
each_layer = pytest.mark.parametrize("layer", layers.LAYERS)


def agreeing_steps(layer, nodes, graphs):
    ours, theirs = (layers.Step(library, layer, nodes) for library in layers.LIBRARIES)
    found = ours(graphs[0])
    for graph in graphs:
        wanted = theirs(graph)
        scale = max(tensor.norm() for tensor in wanted)
        for mine, other in zip(found, wanted, strict=True):
            assert (mine - other).norm() <= 1e-3 * other.norm() + 1e-6 * scale
    return ours, theirs


@each_layer
@pytest.mark.parametrize("name", GRAPHS)
def test_a_step(race, name, layer):
    edge_index, nodes = layers.edge_index_of(name), suite.graph(name).shape[0]
    graphs = {"PyG": edge_index}
    if layer not in layers.ATTENTION_LAYERS:
        graphs["PyG on CSR"] = layers.as_csr(edge_index, nodes)
    if layer == "GCNConv":  # PyG adds to the loops of an adjacency, but keeps those of a list
        assert not (edge_index[0] == edge_index[1]).any()
    ours, theirs = agreeing_steps(layer, nodes, list(graphs.values()))
    others = {peer: lambda graph=graph: theirs(graph) for peer, graph in graphs.items()}
    race(f"layer{layers.FAULTS}", f"{layer}, {name}", lambda: ours(edge_index), others)


@each_layer
def test_a_new_edge_index_each_step(race, layer):
    whole, nodes = layers.edge_index_of("blogcatalog"), suite.graph("blogcatalog").shape[0]
    samples = [whole[:, torch.randperm(whole.shape[1])[:100_000]] for _ in range(8)]
    batches = (sample.clone() for sample in itertools.cycle(samples))
    ours, theirs = agreeing_steps(layer, nodes, samples[:1])
    others = {"PyG": lambda: theirs(next(batches))}
    race(f"layer{layers.FAULTS}", f"{layer}, new edges", lambda: ours(next(batches)), others)


@pytest.mark.parametrize("layer", layers.ATTENTION_LAYERS)
def test_memory(benchmark, layer):
    suite.graph("blogcatalog")

    def measure(library):
        command = sys.executable, layers.__file__, library, layer, "blogcatalog"
        return int(subprocess.run(command, capture_output=True, check=True).stdout)

    found = benchmark.pedantic(lambda: {library: measure(library) for library in layers.LIBRARIES})
    benchmark.extra_info.update(work="layer memory", case=layer, extra_bytes=found)


@pytest.mark.parametrize("model", ["GCN", "GAT"])
def test_training_on_cora(benchmark, model):
    example = runpy.run_path(Path(__file__).parent.parent / "examples" / "train_gnn.py")
    files = ("cora.npz", "cora.features.npz", "cora.labels.npy", "cora.split.npz")
    data = example["from_files"](*map(suite.data_file, files))

    def five_seeds():
        return [
            {
                name: example["train"](model, nn, data, seed=seed)
                for name, nn in layers.LIBRARIES.items()
            }
            for seed in range(5)
        ]

    runs = benchmark.pedantic(five_seeds)
    outcomes = {
        name: {
            "accuracies": [run[name].accuracy for run in runs],
            "epoch": statistics.median(run[name].epoch_seconds for run in runs),
            "inference": statistics.median(run[name].inference_seconds for run in runs),
        }
        for name in layers.LIBRARIES
    }
    benchmark.extra_info.update(work="training", case=model, outcomes=outcomes)
    ours, theirs = (statistics.mean(outcome["accuracies"]) for outcome in outcomes.values())
    assert ours >= theirs - 0.01
