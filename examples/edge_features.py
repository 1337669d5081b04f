"""Train an attention model with edge features to classify the nodes of a graph, with `fuse`.

An edge's features say how much its two ends' neighbourhoods overlap, and how large they are. With
no files, the graph is generated.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch_geometric.nn import GATv2Conv
from train_gnn import Data, from_files, generated

import fusedmm as fm
import fusedmm.pyg


def edge_features(data: Data) -> Tensor:
    (sources, targets), nodes = data.edge_index.numpy(), len(data.x)
    A = scipy.sparse.csr_array((np.ones(len(sources)), (targets, sources)), (nodes, nodes))
    shared, degrees = fm.spgemm(A, A.T, mask=A)[targets, sources], A.sum(1) + 1
    overlap = shared / np.sqrt(degrees[sources] * degrees[targets])
    found = np.stack([overlap, *np.log1p([shared, degrees[sources], degrees[targets]])], axis=1)
    return torch.tensor((found - found.mean(0)) / (found.std(0) + 1e-9)).float()


class Model(nn.Module):
    def __init__(self, features: int, classes: int, width: int = 64) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(features, width), nn.Linear(width, classes)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.convs = nn.ModuleList(GATv2Conv(width, width // 4, 4, edge_dim=4) for _ in range(2))

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        x = F.gelu(self.first(x))
        for norm, conv in zip(self.norms, self.convs, strict=True):
            x = x + F.gelu(conv(norm(x), edge_index, edge_attr))
        return self.last(x)


def score(logits: Tensor, labels: Tensor) -> float:
    """ROC AUC for two classes, and otherwise accuracy."""
    if logits.shape[1] == 2:
        return roc_auc_score(labels, logits[:, 1] - logits[:, 0])
    return (logits.argmax(1) == labels).float().mean().item()


def train(data: Data, is_fused: bool, epochs: int, seed: int = 0) -> tuple[float, float]:
    """The test score at the best validation epoch, and an epoch's seconds."""
    torch.manual_seed(seed)
    model, edge_attr = Model(data.x.shape[1], int(data.labels.max()) + 1), edge_features(data)
    if is_fused:
        model = fusedmm.pyg.fuse(model)  # the one line that differs
    optimizer, scores, seconds = torch.optim.Adam(model.parameters(), 0.01), [], []
    known, *held_out = (data.split[part] for part in ("train", "val", "test"))
    for _ in range(epochs):
        start = time.perf_counter()
        optimizer.zero_grad()
        logits = model(data.x, data.edge_index, edge_attr)
        F.cross_entropy(logits[known], data.labels[known]).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        scores.append([score(logits.detach()[part], data.labels[part]) for part in held_out])
    if is_fused:
        print(fusedmm.pyg.report(model))
    return max(scores, key=lambda pair: pair[0])[1], statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stem", nargs="?", help="reads STEM.npz, STEM.features.npz, STEM.labels.npy, STEM.split.npz"
    )
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--pyg", action="store_true", help="leave the model unfused, to compare")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be at least 1")
    endings = ".npz", ".features.npz", ".labels.npy", ".split.npz"
    try:
        paths = [Path(f"{options.stem}{ending}") for ending in endings]
        data = from_files(*paths, has_counts=False) if options.stem else generated()
    except (OSError, ValueError, KeyError, IndexError) as error:
        parser.error(str(error))
    found, seconds = train(data, not options.pyg, options.epochs)
    print(f"test score {found:.3f}, {seconds * 1e3:.0f} ms an epoch")


if __name__ == "__main__":
    main()
