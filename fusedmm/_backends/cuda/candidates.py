"""The ways in which a GPU can do a work, for planning to choose from."""

import functools
from typing import NamedTuple

from fusedmm._backends.cpu.written import converted
from fusedmm._core.schedule import Schedule
from fusedmm._core.sparse import Sparse
from fusedmm._planning.features import Features
from fusedmm._planning.outcomes import Problem
from fusedmm._planning.strategies import Choice, Mapping, Work

from . import cusparse
from .device import cupy
from .edge_loops import WARP
from .sources import BLOCK
from .written import Uploaded

SPARSE_PRODUCT = "A @ B"


@functools.cache
def hardware(device: int) -> str:
    properties = cupy.cuda.runtime.getDeviceProperties(device)
    return f"{properties['name'].decode()}, {properties['multiProcessorCount']} multiprocessors"


def mappings_for(work: Work) -> list[Mapping]:
    """Return the mappings that tuning tries for this work, with the default one first."""
    if work.family == SPARSE_PRODUCT:
        return [Mapping(is_binned=True), Mapping(cusparse=1)]
    found = [Mapping()]
    if work.is_product and work.itemsize > 2:  # early, so that no budget ends before them
        found += [Mapping(cusparse=number) for number in ((1, 2) if work.width == 1 else (2, 3, 1))]
    found += [Mapping(scales_pieces=True), Mapping(is_binned=True)]
    if work.width > 1:
        shuffling = Mapping(WARP, shuffles_edges=True, scales_pieces=True)
        tiles = [size for size in (128, 256) if size < work.row_bytes]
        found += [
            shuffling._replace(tile_bytes=size) for size in (0, *tiles * (work.family == "sum"))
        ]
    found += [Mapping(edges_per_group=16)]
    found += [Mapping(team, stages_indices=work.width > 1) for team in (WARP, 8)]
    found += [Mapping(WARP), Mapping(1), Mapping(WARP, 32, stages_indices=True)]
    found += [Mapping(keeps_hubs=True), Mapping(BLOCK)]
    return list(dict.fromkeys(found))


class Gpu(NamedTuple):
    gpu: int

    @property
    def hardware(self) -> str:
        return hardware(self.gpu)

    def candidates(
        self, work: Work, F: Features, schedule: Schedule | None, is_thorough: bool = True
    ) -> list[Mapping]:
        found = mappings_for(work)
        own = [each for each in found if not each.cusparse]
        if own == found or work.family == SPARSE_PRODUCT:  # for which CuPy merges repeats first
            return found
        return found if is_thorough and cusparse.takes(F) else own

    def variants(self, work: Work, F: Features, best: Choice) -> list[Mapping]:
        return []

    def written(
        self, source: str, problem: Problem, A: Sparse, B: Sparse | None
    ) -> Uploaded | None:
        on_host = converted(source, problem, A, B)
        return None if on_host is None else Uploaded(on_host)
