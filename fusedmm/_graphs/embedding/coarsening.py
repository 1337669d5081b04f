"""Ever smaller graphs that have the shape of one."""

import dataclasses

import numpy as np
import scipy.sparse

from fusedmm._core.aliases import Array
from fusedmm._graphs.links import Links, components, contracted, with_int32, without_isolated
from fusedmm._kernels.graph import multilevel

_SHRINKING = 3  # from one level to the next, at least
_FEW_VERTICES = 200  # under which a level may shrink less


@dataclasses.dataclass
class Level:
    """A graph in which every vertex has an edge."""

    links: Links
    masses: Array  # the vertices of the finest level that each stands for
    components: Array
    copies: int = 1  # of one graph, which make up this one
    parents: Array | None = None  # in the next level; -1 where that needs none

    @property
    def work(self) -> int:
        """The cost of an epoch on this level, counted in edges."""
        return int(self.links.nnz + 20 * len(self.masses))

    def repeated(self, count: int) -> "Level":
        """Return one graph whose components are `count` copies of this one."""
        links = with_int32(scipy.sparse.block_diag([self.links] * count, format="csr"))
        numbers = self.components + (self.components.max() + 1) * np.arange(count)[:, None]
        return Level(links, np.tile(self.masses, count), numbers.ravel(), count)

    def sums(self, values: Array) -> Array:
        """Return, for each vertex, the sum of the values over its component."""
        sums: Array = np.bincount(self.components, values)[self.components]
        return sums

    def means(self, values: Array) -> Array:
        """Return, for each vertex, the mean of the values over its component, weighted by mass."""
        means: Array = self.sums(self.masses * values) / self.sums(self.masses)
        return means

    def centred(self, xy: Array) -> Array:
        centred: Array = xy - np.column_stack([self.means(axis) for axis in xy.T])
        return centred

    def inherited(self, coarser: Array) -> Array:
        """Place each vertex where its parent is in `coarser`, or at 0 if it has none."""
        places: Array = np.pad(coarser.astype(np.float32), [(0, 1), (0, 0)])[self.parents]
        return places


def finest(links: Links) -> Level:
    return Level(links, np.ones(links.shape[0], np.float32), components(links))


def hierarchy(level: Level, generator: np.random.Generator) -> list[Level]:
    """Coarsen a graph, and return the levels from the coarsest to this one.

    A component that has become one vertex drops out.
    """
    levels = []
    while level.links.nnz:
        levels.append(level)
        level.parents, coarse = _halved(level, generator)
        while max(_FEW_VERTICES, len(level.masses) / _SHRINKING) < len(coarse.masses):
            parents, coarse = _halved(coarse, generator)
            level.parents = np.append(parents, -1)[level.parents]
        level = coarse
    return levels[::-1]


def _halved(level: Level, generator: np.random.Generator) -> tuple[Array, Level]:
    """Merge matched pairs of vertices, and return each vertex's parent and the coarser level."""
    links = level.links
    order = generator.permutation(links.shape[0])
    pairs, count = multilevel.pairs(links.indptr, links.indices, links.data, level.masses, order)
    coarse, connected = without_isolated(contracted(links, pairs, count))
    component, numbers = np.empty(count, np.int32), np.full(count, -1)
    component[pairs], numbers[connected] = level.components, np.arange(len(connected))
    masses = np.bincount(pairs, level.masses).astype(np.float32)
    return numbers[pairs], Level(coarse, masses[connected], component[connected])
