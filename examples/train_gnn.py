"""Train a two-layer GCN, GraphSAGE and GAT to classify the nodes of a graph.

With no files, the graph is generated: noisy features on communities that link mostly inside.
"""

import argparse
import dataclasses
import statistics
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
import torch_geometric.nn

import fusedmm.pyg

MODELS = ("GCN", "GraphSAGE", "GAT")


@dataclasses.dataclass
class Data:
    edge_index: torch.Tensor
    x: torch.Tensor
    labels: torch.Tensor
    split: dict[str, torch.Tensor]  # the nodes of "train", "val" and "test"


def generated(nodes: int = 5000, classes: int = 8, degree: int = 20) -> Data:
    rng = np.random.default_rng(0)
    labels = np.arange(nodes) % classes
    sources = rng.integers(nodes, size=nodes * degree // 2)
    inside = rng.integers(nodes // classes, size=len(sources)) * classes + labels[sources]
    targets = np.where(rng.random(len(sources)) < 0.6, inside, rng.permutation(sources))
    ends = np.stack([sources, targets])
    x = rng.normal(size=(classes, 64))[labels] * 0.15 + rng.normal(size=(nodes, 64))
    edge_index = torch.tensor(np.hstack([ends, ends[::-1]]))
    return Data(edge_index, torch.tensor(x).float(), torch.tensor(labels), random_split(labels))


def random_split(labels: np.ndarray) -> dict[str, torch.Tensor]:
    known = torch.tensor(np.random.default_rng(0).permutation(np.flatnonzero(labels >= 0)))
    parts = known.tensor_split([len(known) // 5, 2 * len(known) // 5])
    return dict(zip(("train", "val", "test"), parts, strict=True))


def from_files(
    graph: Path, features: Path, labels: Path, split: Path | None, has_counts: bool = True
) -> Data:
    entries, classes = scipy.sparse.load_npz(graph).tocoo(), np.load(labels)
    dense = features.suffix == ".npy"
    x = torch.tensor(np.load(features) if dense else scipy.sparse.load_npz(features).toarray())
    if (
        classes.ndim != 1
        or x.ndim != 2
        or not entries.shape == (len(x), len(classes)) == (len(x),) * 2
    ):
        raise ValueError(
            f"the graph is {entries.shape}, the features {tuple(x.shape)} and the labels "
            f"{classes.shape}; expected (n, n), (n, d) and (n,)"
        )
    if has_counts and not dense:  # of words
        x = F.normalize(x.float(), p=1)
    parts = random_split(classes)
    if split is not None:
        parts = {name: torch.arange(len(x))[np.load(split)[name]] for name in parts}
    edge_index = torch.tensor(np.stack([entries.col, entries.row])).long()
    return Data(edge_index, x.float(), torch.tensor(classes).long(), parts)


class Model(torch.nn.Module):
    """The sizes and rates of the GCN and GAT papers. `nn` is fusedmm.pyg or torch_geometric.nn."""

    def __init__(self, name: str, nn: ModuleType, features: int, classes: int) -> None:
        super().__init__()
        if name == "GAT":
            self.first = nn.GATConv(features, 8, heads=8, dropout=0.6)
            self.second = nn.GATConv(64, classes, dropout=0.6)
            self.activation, self.dropout, self.learning_rate = F.elu, 0.6, 0.005
        else:
            layer = nn.GCNConv if name == "GCN" else nn.SAGEConv
            self.first, self.second = layer(features, 16), layer(16, classes)
            self.activation, self.dropout, self.learning_rate = F.relu, 0.5, 0.01

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor) -> torch.Tensor:
        hidden = self.activation(self.first(x, edge_index))
        return self.second(F.dropout(hidden, self.dropout, self.training), edge_index)


@dataclasses.dataclass
class Outcome:
    accuracy: float  # on the test nodes, at the epoch that did best on the validation nodes
    epoch_seconds: float
    inference_seconds: float


def train(name: str, nn: ModuleType, data: Data, epochs: int = 200, seed: int = 0) -> Outcome:
    torch.manual_seed(seed)
    model = Model(name, nn, data.x.shape[1], int(data.labels.max()) + 1)
    optimizer = torch.optim.Adam(model.parameters(), model.learning_rate, weight_decay=5e-4)
    # Dropping a zero changes nothing, and drawing for them all would take most of the time.
    places = data.x.nonzero(as_tuple=True)
    nonzeros, dropped, known = data.x[places], torch.zeros_like(data.x), data.split["train"]
    scores, training, inference = [], [], []
    for _ in range(epochs):
        start = time.perf_counter()
        dropped[places] = F.dropout(nonzeros, model.dropout)
        optimizer.zero_grad()
        logits = model.train()(dropped, data.edge_index)
        F.cross_entropy(logits[known], data.labels[known]).backward()
        optimizer.step()
        middle = time.perf_counter()
        with torch.no_grad():
            right = (model.eval()(data.x, data.edge_index).argmax(1) == data.labels).float()
        training.append(middle - start)
        inference.append(time.perf_counter() - middle)
        scores.append([right[data.split[part]].mean().item() for part in ("val", "test")])
    best = max(scores, key=lambda pair: pair[0])
    return Outcome(best[1], statistics.median(training), statistics.median(inference))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graph", type=Path, help="SciPy .npz; row i gathers from its columns")
    parser.add_argument("--features", type=Path, help=".npy, or SciPy .npz whose rows get sum 1")
    parser.add_argument("--labels", type=Path, help=".npy with a class for each node, -1 for none")
    parser.add_argument("--split", type=Path, help=".npz of train, val and test; else at random")
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--pyg", action="store_true", help="use PyG's layers, to compare")
    options = parser.parse_args()
    files = options.graph, options.features, options.labels
    if any((*files, options.split)) and not all(files):
        parser.error("--graph, --features and --labels go together")
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    try:
        data = from_files(*files, options.split) if all(files) else generated()
    except (OSError, ValueError, KeyError, IndexError) as error:
        parser.error(str(error))
    for name in MODELS:
        found = train(
            name, torch_geometric.nn if options.pyg else fusedmm.pyg, data, options.epochs
        )
        print(
            f"{name:10} test accuracy {found.accuracy:.3f}, {found.epoch_seconds * 1e3:.1f} ms an "
            f"epoch, {found.inference_seconds * 1e3:.1f} ms for inference"
        )


if __name__ == "__main__":
    main()
