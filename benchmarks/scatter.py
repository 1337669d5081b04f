"""Three of the gallery's functions as PyTorch's gather, compute and scatter, in several ways."""

import functools

import numpy as np
import torch


def _by_index_add(rows, messages, size):
    return messages.new_zeros(size, messages.shape[1]).index_add_(0, rows, messages)


def _by_scatter_add(rows, messages, size):
    places = rows[:, None].expand_as(messages)
    return messages.new_zeros(size, messages.shape[1]).scatter_add_(0, places, messages)


def _highest(rows, messages, size):
    places = rows[:, None].expand_as(messages)
    zeros = messages.new_zeros(size, messages.shape[1])
    return zeros.scatter_reduce_(0, places, messages, "amax", include_self=False)


def _mlp_on_edges(rows, columns, X, W):
    return _highest(
        rows, ((X.index_select(0, rows) + X.index_select(0, columns)) @ W).relu(), len(X)
    )


def _mlp_on_vertices(rows, columns, X, W):
    H = X @ W
    return _highest(rows, (H.index_select(0, rows) + H.index_select(0, columns)).relu(), len(X))


def _gine(add, rows, columns, X, E):
    return add(rows, (X.index_select(0, columns) + E).relu(), len(X))


def _gated_gcn(add, rows, columns, X, Wk, Wq, Wv):
    gates = ((X @ Wk).index_select(0, rows) + (X @ Wq).index_select(0, columns)).sigmoid()
    return add(rows, gates * (X @ Wv).index_select(0, columns), len(X))


_SUMS = (_by_index_add, _by_scatter_add)
WAYS = {
    "mlp": [_mlp_on_edges, _mlp_on_vertices],
    "gated_gcn": [functools.partial(_gated_gcn, add) for add in _SUMS],
    "gine": [functools.partial(_gine, add) for add in _SUMS],
}


def ends(A):
    rows = np.repeat(np.arange(A.shape[0]), np.diff(A.indptr))
    return torch.from_numpy(rows), torch.from_numpy(A.indices.astype(np.int64))
