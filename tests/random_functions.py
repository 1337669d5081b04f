"""Seeded random edge functions. Each step keeps its values moderate, so that errors stay small."""

import numpy as np
from per_edge import Entry, is_marked, unmarked
from scipy.special import expit

import fusedmm as fm

_UNARY = [
    np.tanh,
    expit,
    np.sin,
    np.cos,
    np.abs,
    np.negative,
    np.square,
    lambda a: np.exp(np.tanh(a)),
    lambda a: np.log(1.5 + a * a),
    lambda a: np.log1p(a**2),
    lambda a: np.sqrt(2 + a * a),
    lambda a: (2 + np.cos(a)) ** -2,
    lambda a: (1.25 + np.sin(a)) ** 0.7,
    lambda a: np.maximum(a, 0),
    lambda a: np.clip(a, -0.3, 0.6),
    lambda a: np.where(a > 0.1, a, 0.2 * a),
    lambda a: 0.5 * a + 0.25,
    lambda a: a.T,
    lambda a: a.reshape(-1),
    lambda a: a[..., None],
    lambda a: a[::-1],
    lambda a: a[..., 1:],
    lambda a: a[..., ::2],
    lambda a: a[-1],
    lambda a: a[..., : a.shape[-1] // 2] * a[..., a.shape[-1] // 2 :],
    lambda a: a.reshape(2, -1),
    lambda a: a.reshape(-1, 4),
    lambda a: a - a.mean(axis=-1, keepdims=True),
    lambda a: a / np.linalg.norm(1.1 + np.sin(a), axis=0),
    lambda a: a.sum(axis=0) / len(a),
    lambda a: a.mean(axis=-1),
    lambda a: a.max(axis=-1),
    lambda a: a.min(axis=0),
    lambda a: a.mean(),
    lambda a: (a > 0.2).sum(axis=-1) * 0.1,
]
_BINARY = [
    np.add,
    np.subtract,
    np.multiply,
    np.add,
    np.subtract,
    np.multiply,
    np.maximum,
    np.minimum,
    lambda a, b: a / (2 + np.sin(b)),
    lambda a, b: (1.5 + np.tanh(a)) ** np.tanh(b),
    lambda a, b: np.where((a < b - 0.01) | (b > 0.7), a, b),
    lambda a, b: a @ b / a.shape[-1],
    lambda a, b: a @ b / a.shape[-1],
    lambda a, b: np.dot(a, b.T) / a.shape[-1],
    lambda a, b: np.concatenate([a, b], axis=-1),
    lambda a, b: np.concatenate([a, b]),
    lambda a, b: np.stack([a, b], axis=-1),
    lambda a, b: a[..., None] * b,
]
_BY_KIND = [
    lambda a, kind: a[kind],
    lambda a, kind: a[..., -1 - kind],
    lambda a, kind: a[kind % 2, (kind + 1) // 2],
    lambda a, kind: np.where(kind == 1, a, a * kind),
]


def _operands(A, rng, dtype, width):
    (m, n), other = A.shape, rng.choice([1, 3, 8, 20])

    def draw(*shape):
        return rng.uniform(-1, 1, shape).astype(dtype)

    shape = [(width,), (width,), (rng.choice([2, 3, 8]), width)][rng.integers(3)]
    kinds = [fm.edges(rng.integers(0, 3, A.nnz)), fm.cols(rng.integers(0, 3, n, np.uint8))]
    return (
        kinds[rng.integers(2)],
        fm.rows(draw(m, *shape)),
        fm.cols(draw(n, *shape)),
        fm.cols(draw(n, width)),
        fm.edges(draw(A.nnz, *shape[rng.integers(3) :])),
        draw(width, other),
        draw(2 * width, width),
        draw(3, width, other),
        draw(width),
        draw(),
    )


def random_entry(A, seed, dtype=np.float64, widths=(1, 2, 3, 4, 8, 12, 16, 19, 36), steps=14):
    rng = np.random.default_rng(seed)
    operands = _operands(A, rng, dtype, rng.choice(widths))
    values = [unmarked(o)[0] if is_marked(o) else o for o in operands]
    program = []

    def recent():
        return len(values) - 1 if rng.random() < 0.5 else int(rng.integers(1, len(values)))

    while len(program) < steps:
        choices, arguments = [
            (_UNARY, [recent()]),
            (_BINARY, [recent(), int(rng.integers(1, len(values)))]),
            (_BY_KIND, [recent(), 0]),
        ][rng.choice(3, p=[0.3, 0.62, 0.08])]
        step = choices[rng.integers(len(choices))]
        try:
            for kind in range(3):
                value = step(*(values[k] if k else np.int64(kind) for k in arguments))
        except (ValueError, IndexError, TypeError):
            continue
        if 0 < value.size <= 600 and value.ndim <= 4:
            values.append(value)
            program.append((step, arguments))
    reduce = [None, "sum", "mean", "max", "min", "softmax"][seed % 6]
    leading = int(rng.integers(0, values[-1].ndim + 1))

    def fn(*values):
        values = [values[0] + np.int64(0), *values[1:]]
        for step, arguments in program:
            values.append(step(*(values[k] for k in arguments)))
        used = {k for _, arguments in program for k in arguments}
        loose = [values[k].mean() for k in range(len(operands), len(values) - 1) if k not in used]
        result = values[-1] * np.cos(sum(loose)) if loose else values[-1]
        if reduce != "softmax":
            return result
        score = np.sin(result).sum(axis=tuple(range(leading, result.ndim)))
        return score + values[2].mean(), result

    return Entry(fn, operands, reduce)
