"""Train a GraphSAGE recommender on a heterogeneous graph of users and items, in mini-batches.

It needs only PyTorch, PyG and fusedmm. With no file, the graph is generated: users who mostly
choose items of their own genre. ``--pyg`` runs PyG's own loader and layers, which need pyg-lib.
"""

import argparse
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import scipy.stats
import torch
import torch.nn.functional as F
import torch_geometric
from torch_geometric.data import HeteroData

import fusedmm.pyg

CHOSE, CHOSEN_BY = ("user", "chose", "item"), ("item", "chosen_by", "user")


def generated(users: int = 3000, items: int = 2000, genres: int = 20) -> scipy.sparse.coo_array:
    rng = np.random.default_rng(0)
    rows = rng.integers(users, size=15 * users)
    liked = rng.integers(items // genres, size=len(rows)) * genres + rows % genres
    columns = np.where(rng.random(len(rows)) < 0.9, liked, rng.permutation(liked))
    return scipy.sparse.coo_array((np.ones(len(rows)), (rows, columns)), (users, items))


def split(choices: Any) -> tuple[HeteroData, HeteroData]:
    """Return the graph for training and the one for testing, each with its edges to predict."""
    data, choices = HeteroData(), scipy.sparse.coo_array(choices.tocsr())
    data["user"].num_nodes, data["item"].num_nodes = choices.shape
    data[CHOSE].edge_index = torch.tensor(np.stack([choices.row, choices.col])).long()
    data[CHOSEN_BY].edge_index = data[CHOSE].edge_index.flip(0)
    torch_geometric.seed_everything(0)
    train, _, test = torch_geometric.transforms.RandomLinkSplit(
        num_val=0,
        num_test=0.1,
        disjoint_train_ratio=0.3,
        add_negative_train_samples=False,
        edge_types=CHOSE,
        rev_edge_types=CHOSEN_BY,
    )(data)
    return train, test


class Recommender(torch.nn.Module):
    """Scores a pair by the dot product of the user's and the item's vectors."""

    def __init__(self, data: HeteroData, width: int = 64) -> None:
        super().__init__()
        self.tables = torch.nn.ModuleDict(
            {kind: torch.nn.Embedding(data[kind].num_nodes, width) for kind in data.node_types}
        )
        for table in self.tables.values():  # or the first steps would only unlearn noise
            torch.nn.init.normal_(table.weight, std=0.01)
        layers = torch_geometric.nn.GraphSAGE(width, width, num_layers=2)
        self.encoder = torch_geometric.nn.to_hetero(layers, data.metadata())

    def forward(self, batch: HeteroData) -> torch.Tensor:
        x = {kind: table(batch[kind].n_id) for kind, table in self.tables.items()}
        z = self.encoder(x, batch.edge_index_dict)
        users, items = batch[CHOSE].edge_label_index
        return (z["user"][users] * z["item"][items]).sum(-1)


def loader_of(library: Any, data: HeteroData, **options: Any) -> Any:
    edges, labels = (CHOSE, data[CHOSE].edge_label_index), data[CHOSE].edge_label
    return library.LinkNeighborLoader(data, [20, 10], edges, labels, batch_size=1024, **options)


def train(model: Recommender, optimizer: torch.optim.Optimizer, batches: Iterable[Any]) -> None:
    for batch in batches:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(batch), batch[CHOSE].edge_label).backward()
        optimizer.step()


@torch.no_grad()
def roc_auc(model: Recommender, batches: Iterable[Any]) -> float:
    """Return the chance that a true pair scores above a false one."""
    found = [(model(batch), batch[CHOSE].edge_label > 0) for batch in batches]
    scores, is_true = map(torch.cat, zip(*found, strict=True))
    true, false = scores[is_true].numpy(), scores[~is_true].numpy()
    return float(scipy.stats.mannwhitneyu(true, false).statistic) / len(true) / len(false)


def run(choices: Any, epochs: int, is_ours: bool = True) -> tuple[float, float]:
    """Return the test score, and the seconds that an epoch took."""
    library = fusedmm.pyg if is_ours else torch_geometric.loader
    train_data, test_data = split(choices)
    model = Recommender(train_data)
    if is_ours:
        fusedmm.pyg.fuse(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=True)
    batches = loader_of(library, train_data, neg_sampling="binary", shuffle=True)
    start = time.perf_counter()
    for _ in range(epochs):
        train(model, optimizer, batches)
    seconds = (time.perf_counter() - start) / epochs
    return roc_auc(model, loader_of(library, test_data)), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a SciPy .npz matrix of users by items")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--pyg", action="store_true", help="run without fusedmm")
    given = parser.parse_args()
    matrix = scipy.sparse.load_npz(given.file) if given.file else generated()
    score, seconds = run(matrix, given.epochs, not given.pyg)
    print(f"test ROC AUC {score:.3f}, {seconds:.2f} s an epoch")
