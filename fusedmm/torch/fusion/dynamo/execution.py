"""The calls that a rewritten graph makes: to plan its edges, and to run a stretch on a plan."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedmm._ir.expression import Node
from fusedmm._ir.interpreter import SEEDS
from fusedmm._planning.state import PlanState
from fusedmm.torch import _compat

from ..batch_norm import BatchNorm
from ..graphs import GraphLookup
from ..runner import Runner
from ..tally import Tally
from .indexing import Probe


class Planned(NamedTuple):
    state: PlanState
    graphs: GraphLookup


class Planner:
    """Plans the edges between one or two index tensors. Each has the probes of all its uses."""

    def __init__(self, probes: Sequence[Sequence[Probe]]) -> None:
        self._probes = probes

    def __call__(self, holder: Tensor | None, lengths: list[int], *indices: Tensor) -> Planned:
        """`holder` keeps the last plan, for indices that do not outlive the call."""
        graphs = GraphLookup(_compat.base_of(indices[0]), is_trusted=False, lends=False)
        ends, plan = list(map(_as_vector, indices)), None
        with contextlib.suppress(ValueError):
            plan = graphs.plan_between(ends, lengths)
        if plan is None:
            plan = graphs.plan_between(list(map(_in_range, ends, lengths, self._probes)), lengths)
        if holder is not None:
            GraphLookup(holder, is_trusted=False, lends=False).keep(self, plan)
        return Planned(plan, graphs)


def _as_vector(index: Tensor) -> Tensor:
    return index if index.ndim == 1 else index.flatten(1)[:, 0]


def check_index(probe: Probe, index: Tensor, length: int) -> None:
    """Raise PyTorch's own error for a bad index that is no end of a plan."""
    if index.numel():
        probe(torch.zeros(length, 1), torch.stack(torch.aminmax(index)).cpu())


def _in_range(index: Tensor, length: int, probes: Sequence[Probe]) -> Tensor:
    """Raise PyTorch's own error for a bad index, or else count negative ones from the end."""
    for probe in probes:
        probe(torch.zeros(length, 1), index.cpu())
    return torch.where(index < 0, index + length, index)


def new_seed() -> float:
    """Draw a dropout's seed from PyTorch's generator."""
    return float(torch.randint(2, SEEDS, (), device="cpu"))


def with_shape(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor without memory, for a call that reads none of its values."""
    return torch.empty((), dtype=dtype, device=device).expand(shape)


class _Operands:
    def __init__(self, values: dict[Node, Any], snapshots: set[int]) -> None:
        self.given, self._snapshots = values.__getitem__, snapshots

    def is_snapshot(self, tensor: Tensor) -> bool:
        return id(tensor) in self._snapshots


class StretchRunner:
    """Runs one stretch's expression. `tally` tells which kernels have run it."""

    def __init__(
        self,
        root: Node,
        dtype: torch.dtype,
        numbers: dict[Node, float],
        is_private: dict[Node, bool],
        is_transposed: bool,
    ) -> None:
        """`is_private` has the leaves that are passed, and whether nothing can change them."""
        self._root, self._dtype, self._numbers = root, dtype, numbers
        self._is_private, self.is_transposed = is_private, is_transposed
        self.tally = Tally()

    def __call__(self, planned: Planned, *passed: Any) -> Tensor:
        values = dict(zip(self._is_private, passed, strict=True))
        snapshots = {id(values[leaf]) for leaf, private in self._is_private.items() if private}
        state = planned.state.transposed() if self.is_transposed else planned.state
        operands = _Operands(values | self._numbers, snapshots)
        return Runner(planned.graphs, self.tally).run(self._root, state, self._dtype, operands)


@dataclasses.dataclass(frozen=True)
class Fitter:
    """Finds a batch norm's statistics, with the runner of its moments."""

    moments: StretchRunner
    norm: BatchNorm

    def __call__(
        self, planned: Planned, tensors: Sequence[Tensor | None], *operands: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance, weight, bias = tensors
        norm = self.norm._replace(running_mean=mean, running_var=variance, weight=weight, bias=bias)
        moments = functools.partial(self.moments, planned, *operands)
        return norm.fitted(moments, planned.state.nnz, planned.graphs.graph.device)


@dataclasses.dataclass(frozen=True)
class Combiner:
    """Merges a scatter's totals or extremes into its `out`, which is None if it was zeros."""

    reduce: str
    include_self: bool
    is_in_place: bool
    is_transposed: bool

    def __call__(self, planned: Planned, reduced: Tensor, out: Tensor | None) -> Tensor:
        if out is not None and self.reduce == "sum" and self.include_self:
            return out.add_(reduced) if self.is_in_place else (out + reduced).contiguous()
        state = planned.state.transposed() if self.is_transposed else planned.state
        counts = torch.from_numpy(np.diff(state.indptr)).to(reduced.device)
        counts = counts.view(-1, *[1] * (reduced.ndim - 1))
        # A copy, since the backward pass may read it after `out` has been overwritten.
        before = reduced.new_zeros(()) if out is None else out.clone()
        if self.reduce == "mean":
            total = before + reduced if self.include_self else reduced
            reduced = total / (counts + 1 if self.include_self else counts.clamp(min=1))
        elif self.include_self:
            reduced = (torch.maximum if self.reduce == "amax" else torch.minimum)(before, reduced)
        if out is None:
            return reduced
        merged = torch.where(counts > 0, reduced, before)
        return out.copy_(merged) if self.is_in_place else merged.contiguous()
