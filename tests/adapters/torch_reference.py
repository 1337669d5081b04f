"""The kernels in plain PyTorch, one message per edge, for autograd to differentiate."""

import reference
import torch


def ends(A):
    rows, columns, _ = reference.edges(A)
    return torch.tensor(rows).long(), torch.tensor(columns).long()


def _sum_by_row(A, messages):
    return messages.new_zeros(A.shape[0], *messages.shape[1:]).index_add(0, ends(A)[0], messages)


def _like(per_edge, messages):
    return per_edge.reshape(per_edge.shape + (1,) * (messages.ndim - per_edge.ndim))


def aggregate(A, messages, reduce="sum", weighted=True, values=None):
    rows = ends(A)[0]
    if weighted:
        messages = messages * _like(torch.tensor(A.data) if values is None else values, messages)
    if reduce == "mean":
        messages = messages / _like(torch.bincount(rows)[rows], messages)
    if reduce in ("max", "min"):
        won = torch.zeros_like(messages)
        for row in rows.unique():  # argmax takes the first of equals
            (own,) = torch.where(rows == row)
            best = (messages[own] if reduce == "max" else -messages[own]).argmax(0, keepdim=True)
            won[own] = torch.zeros_like(won[own]).scatter(0, best, 1)
        messages = messages * won
    return _sum_by_row(A, messages)


def spmm(A, X, **options):
    return aggregate(A, X[ends(A)[1]], **options)


def edge_dot(A, X, Y):
    rows, columns = ends(A)
    return (X[rows] * Y[columns]).sum(-1)


def fusedmm(A, X, Y, pattern, **options):
    rows, columns = ends(A)
    x, y = X[rows], Y[columns]
    if pattern == "dot":
        return aggregate(A, (x * y).sum(1, keepdim=True) * y, **options)
    if "sigmoid" in pattern:
        s = (x * y).sum(1, keepdim=True)
        return aggregate(A, (s if pattern == "sigmoid" else -s).sigmoid() * y, **options)
    s = (y - x).square().sum(1, keepdim=True)
    apart = s > 0
    safe = torch.where(apart, s, 1)
    root, inverse = safe.sqrt() * apart, apart / safe
    h = {
        "student_t": 2 / (1 + s),
        "fr": 1 + inverse,
        "linlog": torch.log2(1 + root),
        "forceatlas": root + inverse,
    }[pattern]
    return aggregate(A, h * (y - x), **options)


def edge_softmax(A, scores):
    rows = ends(A)[0]
    top = scores.new_zeros(A.shape[0], *scores.shape[1:])
    places = _like(rows, scores).expand_as(scores)
    top = top.scatter_reduce(0, places, scores.detach(), "amax", include_self=False)
    powers = (scores - top.nan_to_num(neginf=0)[rows]).exp()
    totals = _sum_by_row(A, powers)
    return powers / torch.where(totals == 0, 1, totals)[rows]


def _attend(A, scores, V, bias, mask):
    weights = edge_softmax(A, scores if bias is None else scores + _like(bias, scores))
    return spmm(A, V, values=weights * mask)


def attention(A, Q, K, V, scale=None, bias=None, mask=1):
    return _attend(A, (scale or Q.shape[-1] ** -0.5) * edge_dot(A, Q, K), V, bias, mask)


def additive_attention(A, Q, K, V, att=None, negative_slope=0.2, bias=None, mask=1):
    rows, columns = ends(A)
    scores = torch.nn.functional.leaky_relu(Q[rows] + K[columns], negative_slope)
    return _attend(A, scores if att is None else (scores * att).sum(-1), V, bias, mask)
