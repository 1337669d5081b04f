"""Force2Vec's training loop as a PyTorch or a DGL user would write it.

Each batch's subgraph is built beforehand. Every class gives one batch's attraction,
the sum over neighbours of 2 (z_j - z_i) / (1 + |z_j - z_i|²).
"""

import importlib
import warnings

import numpy as np
import scipy.sparse
import torch

BATCH_SIZE, NEGATIVES, LEARNING_RATE = 384, 5, 0.02


class Gathered:
    """One message per edge."""

    def __init__(self, block: scipy.sparse.csr_array) -> None:
        entries = block.tocoo()
        self.rows, self.columns = torch.tensor(entries.row).long(), torch.tensor(entries.col).long()

    def __call__(self, own: torch.Tensor, Z: torch.Tensor) -> torch.Tensor:
        toward = Z.index_select(0, self.columns).sub_(own.index_select(0, self.rows))
        toward.mul_(2 / (1 + torch.linalg.vecdot(toward, toward))[:, None])
        return torch.zeros_like(own).index_add_(0, self.rows, toward)


class Sparse(Gathered):
    """Distances from one difference per edge, then a sparse product."""

    def __init__(self, block: scipy.sparse.csr_array) -> None:
        super().__init__(block)
        parts = map(torch.tensor, (block.indptr, block.indices, np.ones(block.nnz, np.float32)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # that sparse tensors are in beta
            self.block = torch.sparse_csr_tensor(*parts, block.shape)

    def __call__(self, own: torch.Tensor, Z: torch.Tensor) -> torch.Tensor:
        toward = Z.index_select(0, self.columns).sub_(own.index_select(0, self.rows))
        squares = torch.linalg.vector_norm(toward, dim=1).square_()
        weights = torch.div(2, squares.add_(1), out=self.block.values())
        totals = torch.zeros(len(own)).index_add_(0, self.rows, weights)
        return (self.block @ Z).addcmul_(own, totals[:, None], value=-1)


class Dgl:
    def __init__(self, block: scipy.sparse.csr_array) -> None:
        dgl, entries = importlib.import_module("dgl"), block.tocoo()
        self.ops = dgl.ops
        self.graph = dgl.heterograph(  # a row is a destination
            {("column", "edge", "row"): (torch.tensor(entries.col), torch.tensor(entries.row))},
            {"row": entries.shape[0], "column": entries.shape[1]},
        )
        self.graph.create_formats_()

    def __call__(self, own: torch.Tensor, Z: torch.Tensor) -> torch.Tensor:
        toward = self.ops.u_sub_v(self.graph, Z, own)
        toward.mul_(2 / (1 + torch.linalg.vector_norm(toward, dim=1, keepdim=True).square_()))
        return self.ops.copy_e_sum(self.graph, toward)


WAYS = {"PyTorch": (Gathered, Sparse), "DGL": (Dgl,)}


class Loop:
    def __init__(
        self, way: type, A: scipy.sparse.csr_array, Z: np.ndarray, negatives: int = NEGATIVES
    ) -> None:
        self.Z, self.negatives = torch.tensor(Z), negatives
        self.batches = {
            first: way(A[first : first + BATCH_SIZE]) for first in range(0, len(Z), BATCH_SIZE)
        }

    @torch.no_grad()
    def epoch(self) -> None:
        Z = self.Z
        drawn = torch.randint(len(Z), (len(self.batches), self.negatives))
        for (first, attraction), negatives in zip(self.batches.items(), drawn, strict=True):
            own = Z[first : first + BATCH_SIZE]
            away = own[:, None] - Z.index_select(0, negatives)
            s = torch.linalg.vector_norm(away, dim=2, keepdim=True).square_()
            away.mul_((2 / (s * (1 + s))).nan_to_num_(posinf=0)).clamp_(-5, 5)
            own.add_(attraction(own, Z).add_(away.sum(1)), alpha=LEARNING_RATE)
