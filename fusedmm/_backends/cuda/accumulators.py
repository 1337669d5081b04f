"""A row's running results, in registers.

An edge, another lane, another warp and another piece of the row all join them by the same merge.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fusedmm._backends.code import Value
from fusedmm._ir.passes import Result

from .values import At, Run, Values


class Cell(NamedTuple):
    """Registers that merge together: a sum; a best value and its place; or a softmax's top score,
    its total, and the sums that share them.
    """

    elements: list[At]
    registers: list[str]


def store(values: Values, target: Value, c_type: str, run: Run, texts: list[str]) -> None:
    code, pack = values.code, f"fm_pack<{c_type}, {len(texts)}>"
    with code.block(f"if ({run.is_valid})"):
        code.line(f"{pack} written;")
        for step, text in enumerate(texts):
            code.line(f"fm_write(written.at[{step}], {text});")
        code.line(f"*({pack} *)({target} + {run.first}) = written;")


def tiles_for(values: Values, size: int) -> int:
    """Return how many tiles a result of this size takes along the grid's second axis."""
    return -(-values.chunks_in(size) // values.most_chunks(size))


class Accumulator:
    def __init__(self, values: Values, result: Result, tiles: int, first_place: str) -> None:
        """Start the registers. `first_place` is a maximum's winner if no value is above -inf."""
        self.starts = {"max": ("-fm_infinity()", first_place), "softmax": ("fm_lowest()", "0")}
        self.values, self.result, size = values, result, result.node.size
        self.kind = {"mean": "sum", "min": "max"}.get(result.how, result.how)
        self.sign = "-" * (result.how == "min")
        self.per_head = size // result.extra.size if result.extra else 1
        chunks = min(values.chunks_in(size), values.most_chunks(size))
        before = f"(int)blockIdx.y * {values.most_chunks(size)} + " if tiles > 1 else ""
        self.runs = [
            values.run_of(size, Value(f"({before}{chunk})" if before else str(chunk)))
            for chunk in range(chunks)
        ]
        self.cells = [list(self._cells_of(run)) for run in self.runs]

    def _cells_of(self, run: Run) -> Iterator[Cell]:
        for _, together in itertools.groupby(run.elements, lambda at: at.coarser(self.per_head)):
            elements = list(together)
            sums = ("0",) * (0 if self.kind == "max" else len(elements))
            starts = *self.starts.get(self.kind, ()), *sums
            yield Cell(elements, [self.values.code.variable("real", s, "r") for s in starts])

    @property
    def every_cell(self) -> list[Cell]:
        return [cell for cells in self.cells for cell in cells]

    def merge(self, cell: Cell, others: list[str], is_later: bool = False) -> None:
        """Join other registers to the cell's. `is_later` says that their edges come after its."""
        code, own = self.values.code, cell.registers
        if self.kind == "sum":
            code.line(f"{own[0]} += {others[0]};")
        elif self.kind == "max":
            code.line(f"fm_merge_{'later' if is_later else 'best'}({', '.join(own + others)});")
        else:
            joined = f"fm_merge_softmax({', '.join(own[:2] + others[:2])})"
            factors = code.variable("fm_pack<real, 2>", joined, "factors")
            for mine, other in zip(own[2:], others[2:], strict=True):
                code.line(f"{mine} = {mine} * {factors}.at[0] + {other} * {factors}.at[1];")

    def add_edge(self) -> None:
        for cell in self.every_cell:
            terms = [f"{self.sign}{self.values(self.result.node, at)}" for at in cell.elements]
            if self.kind == "max":
                terms.append("fm_from_bits((unsigned)edge + 1)")
            elif self.result.extra is not None:
                score = self.values(self.result.extra, cell.elements[0].coarser(self.per_head))
                terms = [score.text, "1", *terms]
            self.merge(cell, terms, is_later=True)

    def _finished(self, cell: Cell) -> list[str]:
        own = cell.registers
        if self.kind == "softmax":
            return [f"{total} * ({own[1]} == 0 ? 0 : 1 / {own[1]})" for total in own[2:]]
        if self.kind == "max":
            return [f"length ? {self.sign}{own[0]} : 0"]
        return [f"{own[0]} / fm_maximum(length, 1)" if self.result.how == "mean" else own[0]]

    def _note(self, run: Run, cell: Cell, residual: Value) -> None:
        code, own, at = self.values.code, cell.registers, cell.elements[0]
        if self.kind == "max":
            winner = f"length ? EDGE_ID(fm_bits({own[1]}) - 1) : 0"
            code.line(f"if ({run.is_valid}) {residual}[{at}] = fm_from_bits({winner});")
            return
        head, heads = at.coarser(self.per_head), self.result.node.size // self.per_head
        with code.block(f"if ({run.is_valid} && {at} % {self.per_head} == 0)"):
            code.line(f"{residual}[{head}] = {own[0]};")
            code.line(f"{residual}[{heads} + {head}] = {own[1]} == 0 ? 0 : 1 / {own[1]};")

    def finish(self, target: Value, c_type: str, residual: Value | None) -> None:
        for run, cells in zip(self.runs, self.cells, strict=True):
            texts = [text for cell in cells for text in self._finished(cell)]
            store(self.values, target, c_type, run, texts)
            for cell in cells if residual is not None else ():
                assert residual is not None
                self._note(run, cell, residual)
