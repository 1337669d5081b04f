"""Train a two-layer GAT on a graph that the ranks share out. Start it with torchrun.

The first rank stores the shards. After that, each holds only its own rows and their features.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from train_gnn import generated

import fusedmm.distributed as fd
from fusedmm.pyg import GATConv


class GAT(torch.nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = GATConv(features, 8, heads=8), GATConv(64, classes)

    def forward(self, x: torch.Tensor, graph: fd.DistributedGraph) -> torch.Tensor:
        return self.second(F.elu(self.first(x, graph)), graph)


def prepare(name: Path | None, folder: Path, ranks: int) -> None:
    if name is None:
        data = generated()
        graph, features, labels = data.edge_index, data.x.numpy(), data.labels.numpy()
    else:
        graph, labels = scipy.sparse.load_npz(f"{name}.npz"), np.load(f"{name}.labels.npy")
        features = scipy.sparse.load_npz(f"{name}.features.npz").toarray()
    fd.save_shards(graph, folder, ranks, num_nodes=len(features))
    np.save(folder / "features.npy", features.astype(np.float32))
    np.save(folder / "labels.npy", labels.astype(np.int64))


def train(folder: Path, epochs: int) -> None:
    G = fd.load_shard(folder)
    features, all_labels = (np.load(folder / f"{n}.npy", "r") for n in ("features", "labels"))
    x, labels = (torch.from_numpy(each[G.vertices.numpy()]) for each in (features, all_labels))
    labelled = (labels >= 0).sum()
    dist.all_reduce(labelled)

    torch.manual_seed(0)
    model = DistributedDataParallel(GAT(x.shape[1], int(all_labels.max()) + 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for epoch in range(epochs):
        optimizer.zero_grad()
        share = F.cross_entropy(model(x, G), labels, ignore_index=-1, reduction="sum") / labelled
        (share * dist.get_world_size()).backward()  # DistributedDataParallel takes the mean
        optimizer.step()
        dist.all_reduce(loss := share.detach())
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss:.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "name",
        nargs="?",
        type=Path,
        help="of NAME.npz, NAME.features.npz and NAME.labels.npy (default: a generated graph)",
    )
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--folder", type=Path, help="for the shards, where every rank can read it")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as temporary:
        folders = [options.folder or Path(temporary)]
        if dist.get_rank() == 0:
            prepare(options.name, folders[0], dist.get_world_size())
        dist.broadcast_object_list(folders)
        train(folders[0], options.epochs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
