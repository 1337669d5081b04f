"""Runs a program's steps, compiled if there is a compiler."""

import ctypes
from collections.abc import Callable, Sequence

import numpy as np

from fusedmm._backends.cpu.arrays import deliver, plain_rows, writable
from fusedmm._core.aliases import Allocator, Array, Limit
from fusedmm._core.dtypes import real_dtype
from fusedmm._core.sparse import Sparse, changed_meanwhile
from fusedmm._ir import blockwise
from fusedmm._ir import expression as ir
from fusedmm._ir.expression import SHARED, Node
from fusedmm._ir.interpreter import compute_each
from fusedmm._ir.operations import Op
from fusedmm._ir.passes import Pass
from fusedmm._ir.program import Over, Step
from fusedmm._kernels import driver, kernels_for

from . import column_blocks, compiler, library
from .column_blocks import FormatChooser
from .target import Target
from .tiling import Tile, tiles_of


def _each_of(count: int, chosen: Array | None) -> Sparse:
    """Return one row with an edge for each vertex, so a pass over vertices is one over edges."""
    edges = count if chosen is None else len(chosen)
    zeros = np.zeros(edges, np.int32)
    return Sparse((1, 1), edges, np.array([0, edges]), zeros, zeros, chosen)


class Executable:
    """Steps with their compiled passes. With no `target`, NumPy runs them."""

    def __init__(self, steps: Sequence[Step], target: Target | None, feature_tile: int = 0) -> None:
        self.steps, self._target = steps, target
        self._tiles = tiles_of(steps[-1].work, feature_tile) if steps and target else []
        passes = [step.work for step in (steps[:-1] if self._tiles else steps)]
        self._passes = list(dict.fromkeys([*passes, *(tile.work for tile in self._tiles)]))
        shared = ir.in_order(node for step in steps for node in step.inputs if node.side == SHARED)
        self._shared = [node for node in shared if node.op is not Op.INPUT]
        self._addresses: dict[int, int] = {}  # by the pass's id, as hashing one takes long

    def source(self) -> str:
        assert self._target is not None
        return library.source_of(self._passes, self._target)

    def compile(self) -> None:
        if self._target is not None and self._passes:
            loaded = compiler.load(self.source(), self._target.flags)
            for work in [step.work for step in self.steps] + [tile.work for tile in self._tiles]:
                if work in self._passes:
                    stages = ctypes.c_char.in_dll(loaded, library.symbol(self._passes.index(work)))
                    self._addresses[id(work)] = ctypes.addressof(stages)

    def _launch(
        self,
        work: Pass,
        A: Sparse,
        inputs: list[Array],
        outputs: Sequence[Array],
        residual: Array | None,
        limit: Limit,
        choose_format: FormatChooser | None,
    ) -> None:
        if self._target is None:
            blockwise.run(work, A, inputs, outputs, residual)
            return
        kernel, stages = kernels_for(work.element).GENERATED, self._addresses[id(work)]
        arrays = [*inputs, *outputs] if residual is None else [*inputs, *outputs, residual]
        if choose_format and (sparse_format := choose_format(work, limit)):
            totals = column_blocks.run(work, sparse_format, stages, arrays, limit)
        else:
            totals = driver.run_generated(kernel, A, stages, arrays, residual, limit)
        if totals is None:
            A.check()
            blockwise.check_indices(work, A, inputs)
            raise changed_meanwhile()
        if totals.size:
            sums, start = totals.view(work.written).sum(0, np.float64), 0
            for result, out in zip(work.results, outputs, strict=True):
                if result.how == "total":
                    out[...] = sums[start : start + out.size].reshape(out.shape)
                    start += out.size

    def _launch_tile(
        self,
        tile: Tile,
        A: Sparse,
        inputs: list[Array],
        out: Array,
        limit: Limit,
        choose_format: FormatChooser | None,
    ) -> None:
        def part(array: Array) -> Array:
            rows = array.reshape(len(array), -1)
            step = rows.shape[1] // tile.groups
            return rows[:, tile.first * step : tile.end * step]

        inputs = [
            part(array).reshape(len(array), *leaf.shape) if k in tile.cut else array
            for k, (leaf, array) in enumerate(zip(tile.work.inputs, inputs, strict=True))
        ]
        self._launch(tile.work, A, inputs, [part(out)], None, limit, choose_format)

    def run(
        self,
        A: Sparse,
        known: dict[Node, Array],
        limit: Limit,
        empty: Allocator,
        residual: Array | None = None,
        transpose: Callable[[], Sparse] | None = None,
        choose_format: FormatChooser | None = None,
    ) -> None:
        """Add each step's outputs to `known`, or fill those that it has already.

        With `transpose`, these are gradients, and a vertex without edges takes no part.
        `choose_format` may give the last step a format.
        """
        earlier: tuple[Pass, list[Array], list[Array]] | None = None
        if self._shared:
            compute_each(self._shared, known, real_dtype(self.steps[0].work.element))
        for step in self.steps:
            work, real = step.work, real_dtype(step.work.element)
            inputs = [
                plain_rows(known[node], leaf.detail.dtype)
                for node, leaf in zip(step.inputs, work.inputs, strict=True)
            ]
            matrix, is_partial = _matrix_for(step.over, A, transpose)
            if (
                earlier
                and step.over is Over.COLUMNS
                and not transpose
                and _repeats(earlier, work, inputs)
            ):
                known.update(zip(step.outputs, earlier[2], strict=True))
                continue
            lengths = (1, *A.shape, A.nnz)
            for node in step.outputs:
                if node not in known:
                    known[node] = empty((lengths[node.side], *node.shape), real)
                    if is_partial:
                        known[node].fill(0)
            outputs = [known[node] for node in step.outputs]
            written = [writable(out) for out in outputs]
            tiles, blocks = (self._tiles, choose_format) if step is self.steps[-1] else ([], None)
            for tile in tiles:
                self._launch_tile(tile, matrix, inputs, written[0], limit, blocks)
            if not tiles:
                saved = residual if work.keeps_residual else None
                self._launch(work, matrix, inputs, written, saved, limit, blocks)
            for target, out in zip(written, outputs, strict=True):
                deliver(target, out)
            earlier = work, inputs, outputs


def _repeats(
    earlier: tuple[Pass, list[Array], list[Array]], work: Pass, inputs: list[Array]
) -> bool:
    """Return whether the pass over the rows computed the same, from the same arrays."""
    return earlier[0] == work and all(a is b for a, b in zip(earlier[1], inputs, strict=True))


def _matrix_for(
    over: Over, A: Sparse, transpose: Callable[[], Sparse] | None
) -> tuple[Sparse, bool]:
    """Return the matrix that a pass walks, and whether it leaves out some vertices."""
    if over is Over.EDGES:
        return A, False
    if transpose is None:
        return _each_of(A.shape[over is Over.COLUMNS], None), False
    matrix = A if over is Over.ROWS else transpose()
    if over is Over.TRANSPOSE:
        return matrix, False
    used = np.flatnonzero(matrix.indptr[1:] != matrix.indptr[:-1])
    is_partial = len(used) < matrix.shape[0]
    return _each_of(matrix.shape[0], used if is_partial else None), is_partial
