"""A plan as plain data. Every released version of it must stay readable."""

import dataclasses
from typing import Any

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._core.conversion import as_indices, compressed
from fusedmm._core.schedule import Schedule
from fusedmm._core.sparse import Sparse

from . import records
from .choosing import Choices
from .state import PlanState

_VERSION = 2  # 1 had no schedule and no tuning


def as_plain(state: PlanState) -> dict[str, Any]:
    choices = state.choices
    return {
        "version": _VERSION,
        "shape": (int(state.shape[0]), int(state.shape[1])),
        "indptr": state.indptr,
        "indices": state.indices,
        "edge_ids": state.edge_ids,
        "data": state.data,
        "schedule": choices.schedule and dataclasses.asdict(choices.schedule),
        "tuned": records.as_plain(choices.records),
        "written": records.outcomes_as_plain(choices.outcomes),
    }


def from_plain(stored: dict[str, Any]) -> PlanState:
    if stored.get("version") not in range(1, _VERSION + 1):
        raise ValueError(
            f"the pickled plan has format version {stored.get('version')!r}; this release reads "
            f"up to version {_VERSION}, so upgrade fusedmm"
        )
    shape, ids = stored["shape"], stored["edge_ids"]
    indptr, indices, data = compressed(
        stored["indptr"], stored["indices"], stored["data"], shape[0]
    )
    if ids is not None:
        ids = as_indices(ids, "the edge order")
        _check_permutation(ids, len(data))
    choices = Choices(
        Schedule(**stored["schedule"]) if stored.get("schedule") else None,
        records.from_plain(stored.get("tuned", [])),
        records.outcomes_from_plain(stored.get("written", [])),
    )
    return PlanState.copy_of(Sparse(shape, len(data), indptr, indices, data, ids), choices)


def _check_permutation(edge_ids: Array, nnz: int) -> None:
    seen = np.zeros(nnz, bool)
    seen[edge_ids[(edge_ids >= 0) & (edge_ids < nnz)]] = True
    if len(edge_ids) != nnz or not seen.all():
        raise ValueError("the pickled plan is damaged: its edge order is not a permutation")
