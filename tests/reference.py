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
