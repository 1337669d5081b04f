"""The C source of a library, with an fm_stages for each pass.

It holds only numbers and names of our own: no text of the user's reaches it.
"""

import math
from collections.abc import Sequence

from fusedmm._backends.code import Code
from fusedmm._ir import expression as ir
from fusedmm._ir.passes import ROW_REDUCTIONS, Pass
from fusedmm._ir.views import View

from .fusion import Fusion
from .loops import Loops
from .nest import Nest
from .stages import ACROSS_EDGES, Place, Stage
from .target import Target

_PREFETCH_BYTES = 4096  # as in block.pxi


def _first_reads(stages: list[Stage]) -> list[list[Place]]:
    """List the parts of gathered rows that each stage is the first to read, and so prefetches."""
    seen = set()
    first_reads: list[list[Place]] = [[] for _ in stages]
    for stage, places in zip(stages, first_reads, strict=True):
        if stage.nodes and not stage.is_on_integers and stage.lane_axis != ACROSS_EDGES:
            for node, place in stage.reads.items():
                part = place.number, place.layout.offset, node.size
                is_gathered = place.source in ("column", "edge") and not place.moves
                if is_gathered and place.layout.strides[stage.lane_axis] == 1 and part not in seen:
                    seen.add(part)
                    places.append(place)
    return first_reads


class _Writer:
    def __init__(self, work: Pass, target: Target, name: str) -> None:
        self.work, self.target, self.name = work, target, name
        self.fusion = Fusion(work, target)
        self.tables: dict[tuple[str, int], int] = {}
        self.row_results: list[tuple[int, int, int]] = []  # operand, width, place in the carry
        self.carry_width = 0

    def _table(self, source: str, operand: int) -> int:
        return self.tables.setdefault((source, operand), len(self.tables))

    def _reduce_rows(self, loops: Loops, output: Place) -> None:
        real, width = self.fusion.real, math.prod(output.layout.shape)
        at = self.target.vectors_in(self.carry_width) * self.target.lanes
        self.row_results.append((output.number, width, at))
        self.carry_width = at + width
        residual = output._replace(number=output.number + 1, dtype=real)
        loops.reduce_rows(
            Place("carry", 0, real, output.layout._replace(offset=at)),
            residual if self._finds_winners else None,
            Place("id", 0, real, View((), ()), 1),
        )

    @property
    def _finds_winners(self) -> bool:
        return self.work.keeps_residual and not self.fusion.heads

    def _function(self, name: str, stage: Stage, first_reads: list[Place]) -> str:
        code = Code()
        nest = Nest(stage, self.target, code, self._table)
        loops = Loops(nest, first_reads, self.fusion.reserve, self.fusion.capacity)
        if stage.sink == "softmax":
            code.line("block->softmax(block);")
        elif stage.sink == "zero":
            size = stage.output.edge_stride * stage.output.dtype.itemsize
            start = f"block->scratch + {stage.output.number}"
            code.line(f"memset({start}, 0, fm_whole_vectors(block->edges) * {size});")
        elif stage.is_on_integers:
            loops.integers()
        elif stage.sink in ROW_REDUCTIONS:
            self._reduce_rows(loops, stage.output)
        elif stage.sink == "total":
            loops.total()
        else:
            loops.store()
        code.line("return 1;")
        body = str(code).replace("\n", "\n    ")
        return (
            f"/* {_describe(stage)} */\nFM_STAGE {name}(const fm_block *block) {{\n    {body}\n}}\n"
        )

    def _fetching(self, first_reads: list[list[Place]]) -> list[str]:
        """Return C that prefetches the edges' operands that no stage prefetches.

        A pass over the transpose finds them all over memory.
        """
        fetched = {place.number for places in first_reads for place in places}
        tables = [
            table
            for (source, k), table in self.tables.items()
            if source == "edge" and k not in fetched and k < len(self.work.inputs)
        ]
        each_edge = "for (ptrdiff_t e = 0; e < block->edges; e++)"
        return [f"{each_edge} fm_prefetch(((char *const *)block->tables[{k}])[e]);" for k in tables]

    def _settings(self) -> dict[str, object]:
        fusion, work = self.fusion, self.work
        gathered = [leaf for leaf in work.inputs if leaf.side & ir.COLUMN]
        row_bytes = sum(leaf.size * leaf.detail.dtype.itemsize for leaf in gathered)
        how = work.results[0].how
        size = max(node.size for node in fusion.order if node.side or node in work.roots)
        return {
            "run": f"{self.name}_run",
            "block_edges": fusion.block_edges,
            "ahead": min(max(_PREFETCH_BYTES // (row_bytes or 1), 8), 48),
            "work": max(size, sum(map(ir.cost, fusion.order)) // 8),
            "carry_width": self.carry_width,
            "heads": fusion.heads,
            "scratch_bytes": fusion.scratch_bytes,
            "total_bytes": fusion.total_reals * fusion.real.itemsize,
            "aop": ROW_REDUCTIONS.index(how) if how in ROW_REDUCTIONS[:4] else 0,
            "finds_winners": int(self._finds_winners),
            "out_is_real": int(work.written == fusion.real),
            "table_count": len(self.tables),
            "result_count": len(self.row_results),
            "tables": _array(
                "fm_table", [f"FM_{kind.upper()}_TABLE, {k}" for kind, k in self.tables]
            ),
            "results": _array("fm_row_result", [", ".join(map(str, r)) for r in self.row_results]),
        }

    def __str__(self) -> str:
        stages = self.fusion.stages
        names = [f"{self.name}_stage_{k}" for k in range(len(stages))]
        first_reads = _first_reads(stages)
        functions = list(map(self._function, names, stages, first_reads))
        calls = " &&\n           ".join(f"{name}(block)" for name in names)
        body = "".join(
            f"    {line}\n" for line in (*self._fetching(first_reads), f"return {calls};")
        )
        settings = "".join(f"    .{key} = {value},\n" for key, value in self._settings().items())
        return "\n".join(
            [
                *functions,
                f"static int {self.name}_run(const fm_block *block) {{\n{body}}}\n",
                f"const fm_stages {self.name} = {{\n{settings}}};\n",
            ]
        )


def _array(c_type: str, items: list[str]) -> str:
    return (
        f"(const {c_type}[]){{{', '.join(f'{{{item}}}' for item in items)}}}" if items else "NULL"
    )


def _describe(stage: Stage) -> str:
    operations = [
        node.op.value for node in stage.nodes if node.op in ir.COSTS and node not in stage.reads
    ]
    steps = [*dict.fromkeys(operations), *[stage.reduction] * bool(stage.reduced)]
    sink = f"{stage.sink} by row" if stage.sink in ROW_REDUCTIONS[:4] else stage.sink
    return f"{', '.join([*steps, sink])}: {' x '.join(map(str, stage.shape)) or 1} for each edge"


def symbol(number: int) -> str:
    return f"fm_pass_{number}"


def source_of(passes: Sequence[Pass], target: Target) -> str:
    """Return the C source of a library that runs these passes."""
    element = "bfloat16" if target.element.kind == "V" else target.element.name
    preamble = (
        f"/* Generated by fusedmm for {target.instruction_set}. */\n"
        f"#define FM_VECTOR_BYTES {target.vector_bytes}\n"
        f"#define FM_ELEMENT FM_{element.upper()}\n"
        '#include "stage_support.h"\n'
    )
    writers = (_Writer(work, target, symbol(k)) for k, work in enumerate(passes))
    return "\n".join([preamble, *map(str, writers)])
