"""A fused kernel on a graph too large for one machine: row blocks on a dask.distributed cluster.

Run it with the scheduler's address, or with none to start a cluster on this machine.
"""

import sys
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from dask.distributed import Client, Future
from numpy.typing import NDArray

import fusedmm as fm


@dataclass
class RowBlock:
    rows: slice
    columns: NDArray[np.integer]  # the only rows of Y that this block reads
    plan: Future  # on a worker, with its columns renumbered to match


def distribute(client: Client, A: sp.csr_array, count: int) -> list[RowBlock]:
    """Cut A into blocks of about equal rows plus edges, and send each as a pickled plan, once."""
    work = A.indptr + np.arange(A.shape[0] + 1)
    cuts = np.unique(np.searchsorted(work, np.linspace(0, work[-1], count + 1)))
    blocks = []
    for rows in map(slice, cuts[:-1], cuts[1:]):
        part = A[rows]
        columns, local = np.unique(part.indices, return_inverse=True)
        compact = sp.csr_array((part.data, local, part.indptr), (part.shape[0], len(columns)))
        blocks.append(RowBlock(rows, columns, client.scatter(fm.plan(compact), hash=False)))
    return blocks


def fusedmm(
    client: Client,
    blocks: list[RowBlock],
    X: NDArray[np.floating],
    Y: NDArray[np.floating],
    pattern: str,
) -> NDArray[np.floating]:
    results = []
    for block in blocks:
        (worker, *_) = client.who_has([block.plan])[block.plan.key]
        x, y = client.scatter([X[block.rows], Y[block.columns]], workers=[worker], hash=False)
        results.append(client.submit(fm.fusedmm, block.plan, x, y, pattern, workers=[worker]))
    return np.concatenate(client.gather(results))


def main(address: str | None = None) -> None:
    vertices = 50_000
    A = sp.diags_array(
        [1, 1, 1, 1], offsets=[-200, -1, 1, 200], shape=(vertices, vertices), dtype=np.float32
    ).tocsr()
    Z = np.random.default_rng(0).standard_normal((vertices, 32), np.float32)

    local = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(address) if address else Client(**local) as client:
        blocks = distribute(client, A, count=4)
        forces = fusedmm(client, blocks, Z, Z, "student_t")

    np.testing.assert_allclose(forces, fm.fusedmm(A, Z, Z, "student_t"), atol=1e-6)
    most = max(len(block.columns) for block in blocks)
    print(f"{len(blocks)} blocks agree; none needed over {most:,} of {vertices:,} rows")


if __name__ == "__main__":
    main(*sys.argv[1:])
