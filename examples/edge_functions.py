"""A gallery of edge functions. Run it on a graph file: python edge_functions.py GRAPH"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

import fusedmm as fm


def gcn(y, a):
    """aggregate(A, gcn, cols(X), edges(A.data))"""
    return a * y


def mlp(x, y, W):
    """aggregate(A, mlp, rows(X), cols(X), W, reduce="max")"""
    return np.maximum((x + y) @ W, 0)


def multi_head_dot(q, k):
    """edgewise(A, multi_head_dot, rows(Q), cols(K)), with shapes (n, heads, d)"""
    return (q * k).sum(axis=-1)


def sigmoid_mlp(x, y, a, W1, W2):
    """aggregate(A, sigmoid_mlp, rows(X), cols(X), edges(A.data), W1, W2, reduce="max")"""
    hidden = np.maximum(np.concatenate([x, y]) @ W1, 0)
    return a * expit(hidden @ W2)


def edge_conv(x, y, W, b):
    """aggregate(A, edge_conv, rows(X), cols(X), W, b, reduce="max")"""
    return np.maximum(np.concatenate([x, y - x]) @ W + b, 0)


def gine(y, e):
    """aggregate(A, gine, cols(X), edges(E))"""
    return np.maximum(y + e, 0)


def gated_gcn(x, y, Wk, Wq, Wv):
    """aggregate(A, gated_gcn, rows(X), cols(X), Wk, Wq, Wv)"""
    return expit(x @ Wk + y @ Wq) * (y @ Wv)


def relational_gcn(y, kind, W):
    """aggregate(A, relational_gcn, cols(X), edges(kinds), W, reduce="mean")"""
    return y @ W[kind]


def umap_attraction(x, y, w, a, b):
    """aggregate(A, umap_attraction, rows(Z), cols(Z), edges(A.data), 1.577, 0.895)"""
    s = ((x - y) ** 2).sum()
    apart = np.where(s > 0, s, 1)  # keeps the gradient finite where two points coincide
    pull = -2 * a * b * apart ** (b - 1) / (1 + a * apart**b)
    return w * np.clip(pull * (x - y), -4, 4)


def edge_attention(q, k, v, e):
    """aggregate(A, edge_attention, rows(Q), cols(K), cols(V), edges(E), reduce="softmax")"""
    return (q * (k + e)).sum(axis=-1) / np.sqrt(q.shape[-1]), v + e


def min_plus(distance, length):
    """aggregate(A, min_plus, cols(D), edges(A.data), reduce="min"); A needs loops of length 0"""
    return distance + length


def implicit_residual(user, item, count, alpha):
    """aggregate(R, implicit_residual, rows(U), cols(V), edges(R.data), 40.0)"""
    confidence = 1 + alpha * count
    return (confidence - (confidence - 1) * (user @ item)) * item


class Entry(NamedTuple):
    fn: Callable[..., Any]
    operands: tuple[Any, ...]
    reduce: str | None = "sum"  # None for edgewise

    def __call__(self, A: Any, library: Any = fm, **options: Any) -> Any:
        if self.reduce is None:
            return library.edgewise(A, self.fn, *self.operands, **options)
        return library.aggregate(A, self.fn, *self.operands, reduce=self.reduce, **options)


def gallery(A: Any, d: int = 32, dtype: Any = np.float32) -> dict[str, Callable[[], Entry]]:
    """Each function with random operands, which are made on demand. `d` is a multiple of 4."""
    (m, n), rng = A.shape, np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        return (rng.random(shape, np.float32) * 2 - 1).astype(dtype, copy=False)

    def weights(*shape: int) -> np.ndarray:
        return (draw(*shape) / shape[-2] ** 0.5).astype(dtype)

    def ends(*shape: int) -> tuple[Any, Any]:
        X = draw(m, *shape)
        return fm.rows(X), fm.cols(X if m == n else draw(n, *shape))

    def values() -> Any:
        return fm.edges(abs(draw(A.nnz)))

    def kinds() -> Any:
        return fm.edges(rng.integers(0, 5, A.nnz))

    heads = 4, d // 4
    return {
        "gcn": lambda: Entry(gcn, (ends(d)[1], values())),
        "mlp": lambda: Entry(mlp, (*ends(8), weights(8, d)), "max"),
        "multi_head_dot": lambda: Entry(multi_head_dot, ends(*heads), None),
        "sigmoid_mlp": lambda: Entry(
            sigmoid_mlp, (*ends(d), values(), weights(2 * d, d), weights(d, d)), "max"
        ),
        "edge_conv": lambda: Entry(edge_conv, (*ends(d), weights(2 * d, d), draw(d)), "max"),
        "gine": lambda: Entry(gine, (ends(d)[1], fm.edges(draw(A.nnz, d)))),
        "gated_gcn": lambda: Entry(gated_gcn, (*ends(d), *weights(3, d, d))),
        "relational_gcn": lambda: Entry(
            relational_gcn, (ends(d)[1], kinds(), weights(5, d, d)), "mean"
        ),
        "umap_attraction": lambda: Entry(umap_attraction, (*ends(2), values(), 1.577, 0.895)),
        "edge_attention": lambda: Entry(
            edge_attention,
            (*ends(*heads), fm.cols(draw(n, *heads)), fm.edges(draw(A.nnz, *heads))),
            "softmax",
        ),
        "min_plus": lambda: Entry(min_plus, (ends()[1], values()), "min"),
        "implicit_residual": lambda: Entry(implicit_residual, (*ends(d), values(), 40.0)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", help="any file that fusedmm.read_graph reads")
    parser.add_argument("--width", type=int, default=32)
    arguments = parser.parse_args()
    A, _ = fm.read_graph(arguments.graph)
    for name, make in gallery(A, arguments.width).items():
        entry = make()
        entry(A)  # compiles
        start = time.perf_counter()
        shape = entry(A).shape
        print(f"{name:18} {(time.perf_counter() - start) * 1e3:8.2f} ms  {shape}")


if __name__ == "__main__":
    main()
