"""One run of a prebuilt kernel, on a plain matrix or on each part of a plan's format."""

import dataclasses
import enum
from collections.abc import Iterator

from fusedmm._core.aliases import Array, DType, Limit
from fusedmm._core.pattern import DOT, Pattern
from fusedmm._core.sparse import Sparse, changed_meanwhile
from fusedmm._kernels import Kernel, driver, kernels_for
from fusedmm._planning.formats import Part
from fusedmm._planning.structure import Format


class Score(enum.IntEnum):
    """This says what attention adds to the bias. The kernels know these by number: see job.pxd."""

    NONE = 0
    SCALED_DOT = 1
    LEAKY_SUM = 2
    LEAKY_DOT = 3


@dataclasses.dataclass(slots=True, kw_only=True)
class Extras:
    """These are the further operands of attention and the gradients. job.pxd says what each is."""

    x: Array | None = None
    y: Array | None = None
    values: Array | None = None
    out: Array | None = None
    indices: Array | None = None  # of y's rows, if they are not the matrix's columns
    is_transposed: bool = False
    statistics: Array | None = None
    winners: Array | None = None
    means: Array | None = None
    edge_out: Array | None = None
    score: Score = Score.NONE
    att: Array | None = None
    scale: float = 1.0
    slope: float = 0.0
    dropout: float = 0.0
    seed: int = 0


def _tile_of(array: Array | None, tile: slice) -> Array | None:
    return None if array is None else array.reshape(len(array), -1)[:, tile]


@dataclasses.dataclass(slots=True)
class Launch:
    """A launch is a kernel with its arguments. Every array is in a form that the kernel can use."""

    kernel: Kernel
    element: DType
    _: dataclasses.KW_ONLY
    x: Array | None = None
    y: Array | None = None
    values: Array | None = None
    out: Array | None = None
    heads: int = 1
    pattern: Pattern = DOT
    extras: Extras | None = None
    indices_copy: Array | None = None
    executable: driver.Executable | None = None  # that is to record this launch
    widens: bool = False  # x and y are float32, and the element float64

    def is_idle(self, A: Sparse) -> bool:
        """Return whether there is no edge, no head or no feature, each of which kernels need."""
        gathered = self.y if self.extras is None or self.extras.y is None else self.extras.y
        gathered = self.x if gathered is None else gathered
        return A.nnz == 0 or self.heads == 0 or (gathered is not None and gathered.size == 0)

    def run(self, A: Sparse, limit: Limit) -> None:
        if self.is_idle(A):
            A.check()
            extras = self.extras
            for result in (
                (self.out,) if extras is None else (self.out, extras.out, extras.edge_out)
            ):
                if result is not None:
                    result[...] = 0
            if self.indices_copy is not None:
                self.indices_copy[...] = A.indices
        elif not self._call_driver(A, limit, None):
            A.check()
            raise changed_meanwhile()

    def pieces(self, sparse_format: Format) -> Iterator[tuple["Launch", Part]]:
        """Yield the launches that together do this one, in order."""
        assert self.y is not None
        extras, tile = self.extras, sparse_format.strategy.feature_tile
        executable = None if tile or sparse_format.strategy.column_block else self.executable
        for first in range(0, self.y.size // len(self.y), tile) if tile else (0,):
            x, out = self.x, self.out
            y: Array | None = self.y
            if tile:
                x, y, out = (_tile_of(array, slice(first, first + tile)) for array in (x, y, out))
            for part in sparse_format.parts:
                assert y is not None
                more = extras
                if extras is not None and extras.y is not None:
                    more = dataclasses.replace(extras, y=extras.y[part.columns])
                piece = Launch(
                    part.kernel or self.kernel,
                    self.element,
                    x=x,
                    y=y[part.columns],
                    values=self.values,
                    out=out,
                    heads=self.heads,
                    pattern=self.pattern,
                    extras=more,
                    executable=executable,
                )
                yield piece, part

    def run_part(self, part: Part, sparse_format: Format, limit: Limit) -> None:
        is_sound = self._call_driver(part, limit, sparse_format.strategy.prefetch)
        assert is_sound, "a plan's structure has been checked"

    def _call_driver(self, A: Sparse | Part, limit: Limit, prefetch: int | None) -> bool:
        kernels = kernels_for(self.element, self.widens)
        kernel, inner = getattr(kernels, self.kernel), None
        if type(A) is Part:
            kernel, inner = kernels.PLACED if A.is_placed else kernel, kernel
        least_cost = driver.STREAMING_TASK_COSTS.get(self.kernel, 0)
        return driver.run(
            kernel,
            A,
            self.pattern.codes,
            self.x,
            self.y,
            self.values,
            self.out,
            self.heads,
            limit,
            self.indices_copy,
            self.extras,
            inner,
            0 if least_cost else prefetch,
            least_cost,
            self.executable,
        )
