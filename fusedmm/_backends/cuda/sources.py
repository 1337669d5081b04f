"""Whole kernels: one that walks a matrix for a pass, and one that fills a node's array.

A team of threads takes a row, or a piece of a long one. Its groups of lanes take the edges in turn,
and are merged in a fixed order, so no result needs an atomic and every call gives the same bits.
"""

import contextlib
import functools
import importlib.resources
from typing import NamedTuple

from fusedmm._backends.code import Code, Value
from fusedmm._core.aliases import DType
from fusedmm._core.dtypes import name_of, real_dtype
from fusedmm._ir import expression as ir
from fusedmm._ir.expression import COLUMN, EDGE, SHARED, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.passes import ROW_REDUCTIONS, Pass
from fusedmm._ir.views import View

from .accumulators import Accumulator, Cell, store, tiles_for
from .edge_loops import WARP, InFlight, by_shuffles, with_staged_indices
from .reductions import by_one_thread, compute_first
from .values import TYPES, At, ComputeFirst, Source, Values, as_sum, offset_in

BLOCK = 256
_EDGES_IN_FLIGHT = 4
_BYTES_IN_FLIGHT = 160  # of one lane, which holds them in registers
_LEAN_BYTES = 96  # of those and its running results, which leave a quarter of 32 registers
_LEAN_SUMS = 4
_SHARED_BYTES = 48 * 1024  # what a kernel may declare
_HUB_BYTES = 16 * 1024
# Marks a source in which a value is computed twice and compared, as for the gradient of a maximum.
# NVRTC could fuse its multiplications and additions differently in the two places.
UNCONTRACTED = "// No multiplication is fused with an addition.\n"
_INTEGERS = {1: "signed char", 2: "short", 4: "int", 8: "long long"}

# A stored dtype, or None for one number that is passed by value.
Stored = tuple[DType | None, ...]


def c_type_of(dtype: DType) -> str:
    if dtype.kind in "iu":
        return ("unsigned " * (dtype.kind == "u") + _INTEGERS[dtype.itemsize]).replace(
            " signed", ""
        )
    name = name_of(dtype)
    return {"float32": "float", "float64": "double", "bool": "bool"}.get(name, f"fm_{name}")


@functools.cache
def source_file(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def with_prelude(real: DType, body: str) -> str:
    return f"typedef {c_type_of(real)} real;\n{source_file('prelude.cuh')}\n{body}\n"


def _function(
    name: str, threads: int, parameters: list[str], code: Code, is_lean: bool = False
) -> str:
    """Write a kernel. A lean one gets so few registers that a multiprocessor fills with threads."""
    # Without a number of blocks, ptxas spills registers to fit the most.
    blocks = f"FM_RESIDENT_THREADS / {threads}" if is_lean else 2
    head = f'extern "C" __global__ void __launch_bounds__({threads}, {blocks}) {name}'
    body = "".join(f"    {line}\n" for line in str(code).splitlines())
    return f"{head}(\n    {', '.join(parameters)}) {{\n{body}}}\n"


def _input_parameter(number: int, node: Node, dtype: DType | None) -> str:
    if dtype is None:
        return f"{'double' if node.kind is ir.Kind.REAL else 'int64'} in{number}"
    return f"const char *__restrict__ in{number}, int64 in{number}_stride"


def _row_of(code: Code, name: str, c_type: str, row: Value) -> Value:
    address = f"({c_type} *)({name} + {row} * {name}_stride)"
    return code.let(f"{c_type} *", address, row.depth, "p")


class Form(NamedTuple):
    """How a pass's kernel is built. 0 lanes, or a smaller team, take what the features need."""

    team: int
    has_ids: bool
    stages_indices: bool = False
    keeps_hubs: bool = False
    shuffles_edges: bool = False
    is_narrow: bool = False  # a tile is one load for each lane
    lanes: int = 0
    threads: int = BLOCK
    strided: frozenset[int] = frozenset()  # the inputs whose rows may not follow each other


class WalkKernel(NamedTuple):
    source: str
    form: Form
    tiles: int
    registers: int  # of a lane's running results
    hubs: int
    packed: dict[int, int]  # elements in one load, by input
    loops_over_tasks: bool  # so it may have fewer teams than tasks


def _widest(work: Pass) -> int:
    return 16 // work.element.itemsize


def lanes_for(work: Pass) -> int:
    nodes = (as_sum(n) if n.op is Op.PRODUCT else n for n in ir.in_order(work.roots))
    sizes = [n.args[0].size for n in nodes if n.op in (Op.SUM, Op.MAX)]
    values = Values(Code(), 1, _widest(work))
    runs = max(map(values.chunks_in, sizes + [result.node.size for result in work.results]))
    return min(1 << (runs - 1).bit_length(), WARP)


class _WalkWriter:
    def __init__(self, work: Pass, stored: Stored, form: Form) -> None:
        self.work, self.stored, self.form = work, stored, form
        self.real, self.early = real_dtype(work.element), list[Node]()
        self.by_row = {k: r for k, r in enumerate(work.results) if r.how in ROW_REDUCTIONS}
        sizes = Values(Code(), form.lanes, _widest(work), form.is_narrow)
        self.tiles = max((tiles_for(sizes, r.node.size) for r in self.by_row.values()), default=1)
        self.hub_input, self.hubs, self.edges_in_flight = -1, 0, _EDGES_IN_FLIGHT
        for k, (leaf, dtype) in enumerate(zip(work.inputs, stored, strict=True)):
            if form.keeps_hubs and leaf.side == COLUMN and dtype is not None and not self.hubs:
                self.hub_input, self.hubs = k, _HUB_BYTES // (leaf.size * dtype.itemsize)
        # Only a block with set-up or memory of its own takes several. Other kernels save registers.
        self.loops_over_tasks = bool(self.hubs) or any(r.how == "total" for r in work.results)

    def _start(self, team: int) -> None:
        self.code, lanes, self.shared_bytes = Code(), self.form.lanes, 0
        self.values = Values(self.code, lanes, _widest(self.work), self.form.is_narrow)
        self.code.line(f"const int lane = threadIdx.x % {lanes}, rank = threadIdx.x % {team};")
        self.code.line(f"const unsigned group = fm_mask_of({lanes}), team = fm_mask_of({team});")

    def _each_task(self, team: int) -> contextlib.AbstractContextManager[int]:
        teams = self.form.threads // team
        first = f"blockIdx.x * {teams} + threadIdx.x / {team}"
        step = f"task += gridDim.x * {teams}" if self.loops_over_tasks else "task = tasks"
        return self.code.block(f"for (int64 task = {first}; task < tasks; {step})")

    def _accumulators(self, first_place: str) -> dict[int, Accumulator]:
        results = self.by_row.items()
        return {k: Accumulator(self.values, r, self.tiles, first_place) for k, r in results}

    def _keep_hubs(self) -> None:
        code, k, dtype = self.code, self.hub_input, self.stored[self.hub_input]
        assert dtype is not None
        size, c_type = self.work.inputs[k].size, c_type_of(dtype)
        code.line(f"__shared__ __align__(16) {c_type} hub_rows[{self.hubs * size}];")
        with code.block(f"for (int k = threadIdx.x; k < hub_count * {size}; k += blockDim.x)"):
            row = f"(const {c_type} *)(in{k} + hubs[k / {size}] * in{k}_stride)"
            code.line(f"hub_rows[k] = ({row})[k % {size}];")
        code.line("__syncthreads();")
        self.shared_bytes += _HUB_BYTES

    def _input_row(self, k: int, row: object, start: str = "0") -> str:
        """Return an address in an input's row. A constant stride spares most of its arithmetic."""
        dtype = self.stored[k]
        assert dtype is not None
        size = self.work.inputs[k].size * dtype.itemsize
        stride = f"in{k}_stride" if k in self.form.strided else size
        first = f"(const {c_type_of(dtype)} *)in{k}"
        if start != "0":
            first = f"fm_kept_whole({first} + {start})"
        return f"fm_row({first}, {row}, {stride})"

    def _each_edge(self) -> contextlib.AbstractContextManager[int]:
        code, form = self.code, self.form
        self.shuffled: dict[int, str] = {}
        self.loop: InFlight | None = None
        if form.shuffles_edges and form.team <= WARP:
            for k, (leaf, dtype) in enumerate(zip(self.work.inputs, self.stored, strict=True)):
                is_number = leaf.size == 1 and leaf.kind is ir.Kind.REAL
                if leaf.side == EDGE and is_number and dtype is not None:
                    self.shuffled[k] = f"passed{k}"
            numbers = {
                name: "*" + self._input_row(k, "EDGE_ID(loaded)")
                for k, name in self.shuffled.items()
            }
            edges = min(self.edges_in_flight, 2) if self.early else self.edges_in_flight
            return by_shuffles(code, form.team, form.lanes, edges, numbers)
        if form.stages_indices:
            self.shared_bytes += 4 * form.threads
            return with_staged_indices(code, form.team, form.lanes, form.threads)
        self.loop = InFlight(code, form.team, form.lanes, self.edges_in_flight)
        return self.loop.each_edge()

    def _column_row(self, k: int, index: str, start: str = "0") -> str:
        if not self.hubs:
            return self._input_row(k, index, start)
        if k != self.hub_input:
            return self._input_row(k, f"({index} < 0 ? hubs[~{index}] : {index})", start)
        in_hubs = f"hub_rows + ~{index} * {self.work.inputs[k].size} + {start}"
        return f"({index} < 0 ? {in_hubs} : {self._input_row(k, index, start)})"

    def _load_ahead(self, k: int, itemsize: int, pack: str, index: str, count: int) -> Value:
        assert self.loop is not None
        if self.work.inputs[k].side == COLUMN:
            row = self._column_row(k, self.loop.index, index)
        elif self.form.has_ids:
            row = self._input_row(k, self.loop.load("int", "ids[STEP_EDGE]", 0), index)
        else:  # in 64 bits, so that the edges' places are constants apart
            row = self._input_row(k, f"((int64)first + k * {self.loop.groups})", index)
        return self.loop.load(pack, f"*(const {pack} *){row}", max(count * itemsize, 4))

    def _locate(self, row: Value, depth: int) -> Value:
        """Give each input its place for this edge, and return the edge's id."""
        code = self.code
        edge = code.let("int", "EDGE_ID(edge)", depth)
        for k, (leaf, dtype) in enumerate(zip(self.work.inputs, self.stored, strict=True)):
            if k in self.shuffled or dtype is None:
                place = Value(self.shuffled[k], depth) if k in self.shuffled else Value(f"in{k}")
                self.values.sources[leaf] = Source(place, None)
                continue
            own = (Value("0"), row, Value("index", depth), edge)[leaf.side]
            c_type = c_type_of(dtype)
            address = (self._column_row if leaf.side == COLUMN else self._input_row)(k, own.text)
            place = code.let(f"const {c_type} *", address, own.depth, "p")
            is_ahead = self.loop is not None and own.depth == depth
            load_ahead = (
                functools.partial(self._load_ahead, k, dtype.itemsize) if is_ahead else None
            )
            self.values.sources[leaf] = Source(place, c_type, load_ahead)
        self.values.sources[ir.edge_id()] = Source(Value(f"fm_from_bits({edge})", depth), None)
        return edge

    def _write_edge(self, edge: Value) -> None:
        """Write the results that belong to no row. Each group has totals of its own."""
        code, values, work = self.code, self.values, self.work
        for check in work.checks:
            index, length = values(check.args[0]), check.detail
            code.line(f"if ({index} < {-length} || {index} >= {length}) *fault = 1;")
        once = " && blockIdx.y == 0" * (self.tiles > 1)
        owner = Value(f"(blockIdx.x * blockDim.x + threadIdx.x) / {values.lanes}")
        for k, (how, node, position, _) in enumerate(work.results):
            c_type = "real" if how == "total" else c_type_of(work.written)
            for run in values.runs(node.size) if k not in self.by_row else ():
                target = _row_of(code, f"out{k}", c_type, owner if how == "total" else edge)
                terms = [values(node, at) for at in run.elements]
                if how == "edges":
                    run = run._replace(is_valid=run.is_valid + once)
                    store(values, target, c_type, run, [term.text for term in terms])
                    continue
                start = "" if position is None else f"{values(position)} * {node.size} + "
                for at, term in zip(run.elements, terms, strict=True):
                    code.line(f"if ({run.is_valid}{once}) {target}[{start}{at}] += {term};")

    def _merge_warps(self, owner: Accumulator, cell: Cell, team: int, memory: str) -> None:
        code, lanes = self.code, self.form.lanes
        code.line("__syncthreads();")
        for k, register in enumerate(cell.registers):
            code.line(
                f"if (rank % {WARP} < {lanes}) {memory}[rank / {WARP}][{k}][lane] = {register};"
            )
        code.line("__syncthreads();")
        with code.block(f"for (int warp = 1; warp < {team // WARP} && rank < {lanes}; warp++)"):
            owner.merge(cell, [f"{memory}[warp][{k}][lane]" for k in range(len(cell.registers))])

    def _merge_team(self, cells: list[tuple[Accumulator, Cell]], team: int) -> None:
        code, lanes = self.code, self.form.lanes
        if cells and lanes < min(team, WARP):
            with code.block(f"for (int apart = {lanes}; apart < {min(team, WARP)}; apart *= 2)"):
                for owner, cell in cells:
                    shuffles = (f"__shfl_xor_sync(team, {own}, apart)" for own in cell.registers)
                    owner.merge(cell, [code.variable("real", text, "other") for text in shuffles])
        if cells and team > WARP:
            most = max(len(cell.registers) for _, cell in cells)
            code.line(f"__shared__ real of_warps[{team // WARP}][{most}][{lanes}];")
            self.shared_bytes += team // WARP * most * lanes * self.real.itemsize
            for owner, cell in cells:
                self._merge_warps(owner, cell, team, "of_warps")

    def _partial(self, piece: str, register: int) -> str:
        place = f"(({piece} * {self.tiles} + blockIdx.y) * {self.registers} + {register})"
        return f"partials[{place} * {self.form.lanes} + lane]"

    def _finish(self, accumulators: dict[int, Accumulator], row: Value) -> None:
        residual = _row_of(self.code, "residual", "real", row) if self.work.keeps_residual else None
        c_type = c_type_of(self.work.written)
        for k, accumulator in accumulators.items():
            accumulator.finish(_row_of(self.code, f"out{k}", c_type, row), c_type, residual)

    def _walk(self) -> None:
        team = self.form.team
        self._start(team)
        code = self.code
        if self.hubs:
            self._keep_hubs()
        with self._each_task(team) as depth:
            code.line("const bool is_piece = task < piece_count;")
            code.line("const int listed = task - piece_count;")
            code.line("const int row = is_piece ? pieces[3 * task] : rows ? rows[listed] : listed;")
            code.line("const int begin = is_piece ? pieces[3 * task + 1] : indptr[row];")
            code.line("const int end = is_piece ? pieces[3 * task + 2] : indptr[row + 1];")
            code.line("const int length = end - begin;")
            code.line("if (length > longest) continue;")
            first = f"begin + rank / {self.form.lanes}"
            accumulators = self._accumulators(f"fm_from_bits({first} < end ? {first} + 1 : 0)")
            row = Value("row", depth)
            with self._each_edge() as edge_depth:
                edge, groups = self._locate(row, edge_depth), self.form.threads // self.form.lanes
                for number, node in enumerate(self.early):
                    self.done = number
                    self.shared_bytes += compute_first(
                        self.values, node, groups, self.real.itemsize
                    )
                self.done = len(self.early)
                for accumulator in accumulators.values():
                    accumulator.add_edge()
                self._write_edge(edge)
            cells = [(owner, cell) for owner in accumulators.values() for cell in owner.every_cell]
            self._merge_team(cells, team)
            registers = [register for _, cell in cells for register in cell.registers]
            self.registers = len(registers)
            with code.block(f"if (rank < {self.form.lanes} && is_piece)"):
                for k, register in enumerate(registers):
                    code.line(f"{self._partial('task', k)} = {register};")
            with code.block(f"if (rank < {self.form.lanes} && !is_piece)"):
                self._finish(accumulators, row)

    def _combine(self) -> None:
        """Finish each split row from its pieces."""
        self._start(WARP)
        code, lanes = self.code, self.form.lanes
        with self._each_task(WARP) as depth:
            code.line("const int row = splits[3 * task], length = indptr[row + 1] - indptr[row];")
            accumulators, numbers = self._accumulators("0"), iter(range(self.registers))
            cells = [(owner, cell) for owner in accumulators.values() for cell in owner.every_cell]
            first, end = f"splits[3 * task + 1] + rank / {lanes}", "splits[3 * task + 2]"
            with code.block(
                f"for (int64 piece = {first}; piece < {end}; piece += {WARP // lanes})"
            ):
                for owner, cell in cells:
                    owner.merge(
                        cell, [self._partial("piece", next(numbers)) for _ in cell.registers]
                    )
            self._merge_team(cells, WARP)
            with code.block(f"if (rank < {lanes})"):
                self._finish(accumulators, Value("row", depth))

    def _bytes_in_flight(self) -> int:
        return 0 if self.loop is None else self.loop.loaded_bytes * self.edges_in_flight

    def _is_lean(self) -> bool:
        """Return whether the pass only sums products of so few numbers that 32 registers do."""
        work, form = self.work, self.form
        return (
            all(node.op in (Op.INPUT, Op.VIEW, Op.MULTIPLY) for node in ir.in_order(work.roots))
            and [result.how for result in work.results] == ["sum"]
            and self.loop is not None
            and self._bytes_in_flight() + self.registers * self.real.itemsize <= _LEAN_BYTES
            and self.registers <= _LEAN_SUMS
            and not (form.strided or form.has_ids or self.hubs or form.team > WARP)
        )

    def write(self) -> WalkKernel | None:
        """Write the pass's kernel, or return None if it needs too much shared memory."""
        work, form = self.work, self.form
        while True:
            try:
                self._walk()
            except ComputeFirst as needed:
                self.early.insert(self.done, needed.node)
                if needed.node.size > 1:  # which is staged, and leaves no registers to spare
                    self.edges_in_flight = 1
                continue
            if self.edges_in_flight == 1 or self._bytes_in_flight() <= _BYTES_IN_FLIGHT:
                break
            self.edges_in_flight //= 2
        if self.shared_bytes > _SHARED_BYTES:
            return None
        packed = {k: self.values.packed.get(leaf, 1) for k, leaf in enumerate(work.inputs)}
        names = [f"out{k}" for k in range(len(work.results))] + ["residual"] * work.keeps_residual
        common = ["const int *__restrict__ indptr", "const int *__restrict__ ids", "real *partials"]
        common += [f"char *__restrict__ {name}, int64 {name}_stride" for name in names]
        own = [f"const int *__restrict__ {name}" for name in ("indices", "rows", "pieces", "hubs")]
        own += ["int *fault", "int64 tasks", "int piece_count", "int longest", "int hub_count"]
        own += map(_input_parameter, range(len(work.inputs)), work.inputs, self.stored)
        body = f"#define EDGE_ID(edge) {'ids[edge]' if form.has_ids else '(edge)'}\n\n"
        body += _function("walk", form.threads, common + own, self.code, self._is_lean())
        if self.by_row:
            self._combine()
            parameters = [*common, "const int *splits", "int64 tasks"]
            body += "\n" + _function("combine", form.threads, parameters, self.code)
        has_maximum = any(node.op is Op.MAX for node in ir.in_order(work.roots))
        source = with_prelude(self.real, UNCONTRACTED * has_maximum + body)
        return WalkKernel(
            source, form, self.tiles, self.registers, self.hubs, packed, self.loops_over_tasks
        )


def walk_for(work: Pass, stored: Stored, form: Form) -> WalkKernel:
    """Write a pass's kernel, with fewer groups in a block if they would stage too much."""
    lanes = form.lanes or lanes_for(work)
    forms = [form._replace(lanes=lanes, team=max(form.team, lanes))]
    plain = Form(WARP, form.has_ids, lanes=WARP, strided=form.strided)
    forms += [plain._replace(threads=threads) for threads in (BLOCK, 64, WARP)]
    for each in forms:
        if walk := _WalkWriter(work, stored, each).write():
            return walk
    raise ValueError(
        f"fn's sums, products and concatenations on an edge take over {_SHARED_BYTES // 1024} KB; "
        "expected them to fit a GPU's shared memory"
    )


@functools.lru_cache(maxsize=256)
def filler_for(
    node: Node, layout: View | None, inputs: tuple[Node, ...], stored: Stored, real: DType
) -> str:
    """Write a kernel with a thread for each element of the node, stored as `layout` says.

    The inputs include every sum and concatenation below the node.
    """
    code = Code()
    values = Values(code, 1, 1)
    code.line(f"const int64 number = (int64)blockIdx.x * {BLOCK} + threadIdx.x;")
    code.line(f"const int64 row = number / {node.size};")
    code.line(f"const int own = number % {node.size};")
    code.line("if (number >= count) return;")
    for k, (each, dtype) in enumerate(zip(inputs, stored, strict=True)):
        source = Source(Value(f"in{k}"), None)
        if dtype is not None:
            row, c_type = Value("0" if each.side == SHARED else "row"), c_type_of(dtype)
            source = Source(_row_of(code, f"in{k}", f"const {c_type}", row), c_type)
        values.sources[each] = source
    is_reduction = node.op in (Op.SUM, Op.MAX) and node not in inputs
    value = (
        by_one_thread(values, node, Value("own"))
        if is_reduction
        else values(node, At(Value("own")))
    )
    target = _row_of(code, "out", TYPES[node.kind], Value("row"))
    code.line(f"{target}[{'own' if layout is None else offset_in(layout, 'own')}] = {value};")
    parameters = ["int64 count", "char *out", "int64 out_stride"]
    parameters += map(_input_parameter, range(len(inputs)), inputs, stored)
    return with_prelude(real, UNCONTRACTED + _function("fill", BLOCK, parameters, code))
