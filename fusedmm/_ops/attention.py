"""Scores, their softmax and the weighted sum, in one pass."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fusedmm._core.dense import as_dense, as_features, per_edge
from fusedmm._ir.expression import COLUMN, EDGE, ROW, SHARED

from .operation import Operation, Shape
from .products import dot
from .walk import Walk


def _attend(
    is_additive: bool,
    q: Any,
    k: Any,
    v: Any,
    att: Any,
    bias: Any,
    seed: None,
    kept: Any,
    constant: Any,
    gain: Any,
) -> Any:
    if is_additive:
        s = np.where(q + k > 0, q + k, constant * (q + k))
        s = s if att is None else dot(s, att)
    else:
        s = constant * dot(q, k)
    if bias is not None:
        s = s + (bias if s.ndim else bias.reshape(()))
    return s, v if kept is None else v * (kept * gain)[..., None]


@dataclasses.dataclass
class Attention(Operation):
    """Dot-product attention, or else GAT's, which `att` turns into GATv2's.

    Under dropout, the CPU's kernel draws from `seed`. The reference definition needs `kept`
    instead: a truth value for each edge and head.
    """

    name, names = "attention", ("Q", "K", "V", "att", "bias", "seed", "kept")
    column_names = "K", "V"
    features, saves_result = 3, True

    is_additive: bool
    constant: float | None  # the slope, or the scale
    dropout: float = 0.0

    def cache_key(self) -> Hashable:
        return None if self.dropout else (self.name, self.is_additive, self.constant)

    def checked(
        self,
        A: Any,
        Q: Any,
        K: Any,
        V: Any,
        att: Any,
        bias: Any,
        seed: Any = None,
        kept: Any = None,
    ) -> Sequence[Any]:
        v = as_features(V, "V", A, 1, (2, 3))
        q, k = as_dense(Q, "Q"), as_dense(K, "K")
        has_width = not self.is_additive or att is not None
        leading = (A.shape[0], *v.shape[1:-1])
        if q.shape[: len(leading)] != leading or q.ndim != len(leading) + has_width:
            expected = str((*leading, *"d" * has_width)).replace("'", "")
            raise ValueError(
                f"Q has shape {q.shape}; expected {expected}, as A is {A.shape}, V is {v.shape}"
                + ("" if has_width else " and att is None")
            )
        if k.shape != (A.shape[1], *q.shape[1:]):
            raise ValueError(
                f"K has shape {k.shape}; expected {(A.shape[1], *q.shape[1:])}, as A is {A.shape} "
                f"and Q is {q.shape}"
            )
        if att is not None and att.shape != q.shape[1:]:
            raise ValueError(
                f"att has shape {att.shape}; expected {q.shape[1:]}, as Q is {q.shape}"
            )
        if bias is not None:
            per_edge(bias, "bias", A, math.prod(v.shape[1:-1]))
        return q, k, v, att, bias, seed, kept

    def constant_for(self, Q: Any) -> float:
        return float(max(Q.shape[-1], 1) ** -0.5) if self.constant is None else self.constant

    def row_shape(self, Q: Any, K: Any, V: Any, *others: Any) -> Shape:
        return tuple(V.shape[1:])

    def definition(self, Q: Any, K: Any, V: Any, att: Any, bias: Any, seed: Any, kept: Any) -> Walk:
        gain = 1 / (1 - self.dropout) if self.dropout < 1 else 0.0
        operands = [(ROW, Q), (COLUMN, K), (COLUMN, V), (SHARED, att), (EDGE, bias), (SHARED, None)]
        operands += [(EDGE, kept), *((SHARED, np.array(x)) for x in (self.constant_for(Q), gain))]
        return Walk(_attend, "softmax", operands, (self.is_additive,))

    def residual_shape(self, *operands: Any) -> Shape:
        """Return the shape of the softmax statistics: each head's top score and inverse total."""
        return 2, *operands[2].shape[1:-1]
