"""What the kernels must compute, in plain float64 NumPy. It shares no code with fusedmm."""

import numpy as np


def _reciprocal(s):
    return np.where(s == 0, 0, 1 / s)


VOPS = {
    "row": lambda x, y: x,
    "col": lambda x, y: y,
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "rsub": lambda x, y: y - x,
    "mul": lambda x, y: x * y,
    "max": np.maximum,
    "min": np.minimum,
}
ROPS = {
    "none": lambda x, t: t,
    "sum": lambda x, t: t.sum(1, keepdims=True),
    "sqnorm": lambda x, t: (t * t).sum(1, keepdims=True),
    "norm": lambda x, t: np.sqrt((t * t).sum(1, keepdims=True)),
    "dot": lambda x, t: (x * t).sum(1, keepdims=True),
}
SOPS = {
    "identity": lambda s: s,
    "sigmoid": lambda s: 1 / (1 + np.exp(-s)),
    "one_minus_sigmoid": lambda s: 1 / (1 + np.exp(s)),
    "relu": lambda s: np.maximum(s, 0),
    "leaky_relu": lambda s: np.where(s < 0, 0.2 * s, s),
    "tanh": np.tanh,
    "exp": np.exp,
    "student_t": lambda s: -2 / (1 + s),
    "fr": lambda s: 1 + _reciprocal(s),
    "linlog": lambda s: np.log1p(np.sqrt(s)) / np.log(2),
    "forceatlas": lambda s: np.sqrt(s) + _reciprocal(s),
}
MOPS = {
    "none": lambda h, t, y: h,
    "mul_col": lambda h, t, y: h * y,
    "mul_vec": lambda h, t, y: h * t,
    "add_vec": lambda h, t, y: h + t,
}
AOPS = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}

NAMED = {
    "sigmoid": ("mul", "sum", "sigmoid", "mul_col", "sum"),
    "dot": ("mul", "sum", "identity", "mul_col", "sum"),
    "one_minus_sigmoid": ("mul", "sum", "one_minus_sigmoid", "mul_col", "sum"),
    "student_t": ("sub", "sqnorm", "student_t", "mul_vec", "sum"),
    "fr": ("rsub", "sqnorm", "fr", "mul_vec", "sum"),
    "linlog": ("rsub", "sqnorm", "linlog", "mul_vec", "sum"),
    "forceatlas": ("rsub", "sqnorm", "forceatlas", "mul_vec", "sum"),
    "gcn": ("col", "none", "identity", "none", "sum"),
}


def exact(array):
    return np.asarray(array).astype(np.float64)


def edges(A):
    """Each stored entry's row, column and value, in edge order."""
    if A.format == "coo":
        return A.row, A.col, exact(A.data)
    A = A if A.format == "csc" else A.tocsr()
    lines = np.repeat(np.arange(len(A.indptr) - 1), np.diff(A.indptr))
    others, values = A.indices[: len(lines)], exact(A.data[: len(lines)])
    return (others, lines, values) if A.format == "csc" else (lines, others, values)


def aggregate(A, messages, reduce, weighted=True, values=None):
    rows, _, stored = edges(A)
    if weighted:
        weights = stored if values is None else exact(values)
        messages = messages * weights.reshape(weights.shape + (1,) * (messages.ndim - weights.ndim))
    result = np.zeros((A.shape[0], *messages.shape[1:]))
    order = np.argsort(rows, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(rows[order])) + 1):
        if len(group):
            result[rows[group[0]]] = AOPS[reduce](messages[group], axis=0)
    return result


def spmm(A, X, reduce="sum", **weights):
    with np.errstate(all="ignore"):
        return aggregate(A, exact(X)[edges(A)[1]], reduce, **weights)


def edge_dot(A, X, Y):
    rows, columns, _ = edges(A)
    with np.errstate(all="ignore"):
        return (exact(X)[rows] * exact(Y)[columns]).sum(-1)


def sddmm(A, X, Y):
    with np.errstate(all="ignore"):
        return edges(A)[2] * edge_dot(A, X, Y)


def fusedmm(A, X, Y, pattern, **weights):
    vop, rop, sop, mop, aop = NAMED.get(pattern, pattern)
    rows, columns, _ = edges(A)
    x, y = exact(X)[rows], exact(Y)[columns]
    with np.errstate(all="ignore"):
        t = VOPS[vop](x, y)
        return aggregate(A, MOPS[mop](SOPS[sop](ROPS[rop](x, t)), t, y), aop, **weights)


def edge_softmax(A, scores):
    rows, scores = edges(A)[0], exact(scores)
    top = np.full((A.shape[0], *scores.shape[1:]), -np.inf)
    total = np.zeros_like(top)
    with np.errstate(all="ignore"):
        np.maximum.at(top, rows, scores)
        powers = np.exp(scores - np.where(top == -np.inf, 0, top)[rows])
        np.add.at(total, rows, powers)
        return powers * _reciprocal(total)[rows]


def _attend(A, scores, V, bias):
    if bias is not None:
        scores = (scores.T + exact(bias).T).T
    return spmm(A, V, values=edge_softmax(A, scores))


def attention(A, Q, K, V, scale=None, bias=None):
    scale = max(np.shape(Q)[-1], 1) ** -0.5 if scale is None else scale
    return _attend(A, scale * edge_dot(A, Q, K), V, bias)


def additive_attention(A, Q, K, V, att=None, negative_slope=0.2, bias=None):
    rows, columns, _ = edges(A)
    sums = exact(Q)[rows] + exact(K)[columns]
    scores = np.where(sums > 0, sums, negative_slope * sums)
    return _attend(A, scores if att is None else (scores * exact(att)).sum(-1), V, bias)
