"""One rank of a timed training run: `python ranks.py RANK RANKS FOLDER MODEL [--alone]`.

Before each epoch it waits for a line on standard input, so that runs can take turns; afterwards it
prints the epoch's seconds and its peak memory beyond the imports. With --alone, it is one ordinary
process on the whole graph.
"""

import json
import sys
import time
from pathlib import Path

import scipy.sparse
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch_geometric.nn import Sequential

import fusedmm as fm
import fusedmm.distributed as fd
from fusedmm.pyg import GATConv, GCNConv

FEATURES, HIDDEN, CLASSES = 128, 128, 16


def new_model(name: str) -> torch.nn.Module:
    first = GCNConv(FEATURES, HIDDEN) if name == "GCN" else GATConv(FEATURES, HIDDEN // 4, heads=4)
    second = (GCNConv if name == "GCN" else GATConv)(HIDDEN, CLASSES)
    return Sequential("x, g", [(first, "x, g -> x"), torch.nn.ReLU(), (second, "x, g -> x")])


def resident_bytes(kind: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(kind)[1].split()[0])


def main(rank: int, ranks: int, folder: Path, name: str, is_alone: bool) -> None:
    torch.set_num_threads(1)
    model = new_model(name)
    optimizer = torch.optim.Adam(model.parameters())
    imports = resident_bytes("VmRSS:")
    if is_alone:
        graph = fm.plan(scipy.sparse.load_npz(folder / "graph.npz"))
        count = graph.shape[0]
    else:
        dist.init_process_group("gloo", f"file://{folder}/store-{name}", None, ranks, rank)
        graph, model = fd.load_shard(folder), torch.nn.parallel.DistributedDataParallel(model)
        count = len(graph.vertices)
    x, labels = torch.randn(count, FEATURES), torch.randint(CLASSES, (count,))
    for _ in sys.stdin:
        start = time.perf_counter()
        optimizer.zero_grad()
        F.cross_entropy(model(x, graph), labels).backward()
        optimizer.step()
        figures = time.perf_counter() - start, resident_bytes("VmHWM:") - imports
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4], "--alone" in sys.argv)
