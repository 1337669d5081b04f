"""Runs a traced function's steps on a GPU, forward or backward."""

import functools
import math
from typing import Any, cast

import numpy as np

from fusedmm._core.aliases import DType
from fusedmm._core.devices import DeviceArray
from fusedmm._core.dtypes import name_of, real_dtype
from fusedmm._ir import expression as ir
from fusedmm._ir import interpreter
from fusedmm._ir.expression import COLUMN, SHARED, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.passes import Pass
from fusedmm._ir.program import Over, Program, Step
from fusedmm._ir.request import Arrays, Request
from fusedmm._ir.views import View
from fusedmm._planning.state import PlanState
from fusedmm._planning.strategies import Mapping, Work

from . import cusparse, mapping, tape
from .candidates import Gpu
from .device import Caller, cupy, in_rows, launch, resident_threads, uploaded, with_stride
from .edge_loops import WARP
from .mapping import Tasks
from .matrices import GpuMatrix, one_edge_each
from .sources import BLOCK, Form, Stored, WalkKernel, filler_for, lanes_for, walk_for
from .values import BARRIERS, as_sum

_TOTALS_BYTES = 64 * 2**20
_RESIDENT_BLOCKS = 1024  # where a block has set-up or memory of its own, each takes many tasks


class ReadyStep:
    """A step, with its kernels. Hashing a pass takes too long to do at each call."""

    def __init__(self, step: Step) -> None:
        self.step, self.lanes = step, lanes_for(step.work)
        self.walk = functools.cache(functools.partial(walk_for, step.work))
        width = sum(leaf.size for leaf in step.work.inputs if leaf.side == COLUMN)
        hows = " and ".join(dict.fromkeys(result.how for result in step.work.results))
        family = hows + " of fused messages" * any(
            n.op in BARRIERS for n in ir.in_order(step.work.roots)
        )
        self.work = Work(family, width, name_of(step.work.element))


@functools.lru_cache(maxsize=256)
def _ready(
    request: Request, wanted: frozenset[Node] | None
) -> tuple[Program, list[ReadyStep], Arrays]:
    program = request.program()
    steps, gradients = (program.steps, {}) if wanted is None else program.backward(wanted)
    return program, list(map(ReadyStep, steps)), gradients


def _as_read(given: Any) -> Any:
    """Return an input as a number to pass by value, or as an array on the device."""
    if isinstance(given, DeviceArray):
        return given
    if given.size > 1:
        return uploaded(given)
    return given.item()


def _add_rows(total: Any, rows: Any) -> None:
    total += rows.sum(0).reshape(total.shape)


def _stored(inputs: list[Any]) -> Stored:
    return tuple(each.dtype if isinstance(each, DeviceArray) else None for each in inputs)


def _strided(inputs: list[Any]) -> frozenset[int]:
    arrays = {k: each.array for k, each in enumerate(inputs) if isinstance(each, DeviceArray)}
    return frozenset(k for k, array in arrays.items() if not array.flags.c_contiguous)


def _arguments(
    nodes: tuple[Node, ...], inputs: list[Any], packed: dict[int, int]
) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for k, (node, each) in enumerate(zip(nodes, inputs, strict=True)):
        if isinstance(each, DeviceArray):
            arguments |= with_stride(f"in{k}", in_rows(each, node.side == SHARED, packed.get(k, 1)))
        else:
            arguments[f"in{k}"] = each
    return arguments


@functools.lru_cache(maxsize=1024)
def _inputs_of(node: Node, is_root: bool = True) -> tuple[Node, ...]:
    """Return the leaves below a node. A sum or concatenation stands for those behind it."""
    if node.op is Op.PRODUCT:
        return _inputs_of(as_sum(node), is_root)
    if node.op is Op.INPUT or (node.op in BARRIERS and not is_root):
        return (node,)
    return tuple(dict.fromkeys(found for arg in node.args for found in _inputs_of(arg, False)))


class Run:
    """One call's passes over a matrix."""

    def __init__(
        self,
        caller: Caller,
        A: GpuMatrix,
        state: PlanState | None,
        element: DType,
        is_product: bool = False,
    ) -> None:
        """Prepare a call.

        `is_product` says that its forward pass is A @ X, which cuSPARSE can do too.
        """
        self.caller, self.A, self.state, self.is_product = caller, A, state, is_product
        self.element, self.real = element, real_dtype(element)

    def _fill(
        self, node: Node, layout: View | None, known: Arrays, out: DeviceArray, rows: int
    ) -> None:
        nodes = _inputs_of(node, layout is None)
        inputs = [_as_read(self.evaluate(each, known)) for each in nodes]
        count = rows * node.size
        launch(
            filler_for(node, layout, nodes, _stored(inputs), self.real),
            "fill",
            (-(-count // BLOCK),),
            BLOCK,
            count=count,
            out=out.array,
            out_stride=out.size // rows * out.dtype.itemsize,
            **_arguments(nodes, inputs, {}),
        )

    def evaluate(self, node: Node, known: Arrays) -> Any:
        """Compute a node that needs no walk, such as a shared term or a sum of gradients."""
        if node in known:
            return known[node]
        if node.op is Op.PRODUCT:
            return self.evaluate(as_sum(node), known)
        leaves = {n: known[n] for n in ir.in_order([node]) if n.op is Op.INPUT}
        if not any(isinstance(each, DeviceArray) for each in leaves.values()):
            on_host = {
                n: interpreter.widened(a, n.kind, self.real)[None] for n, a in leaves.items()
            }
            return np.asarray(interpreter.evaluate(node, on_host, self.real)[0])
        leading = ((), self.A.shape[:1], self.A.shape[1:], (self.A.nnz,))[node.side]
        dtype, rows = (np.dtype(bool), np.dtype(np.int64), self.real)[node.kind], (*leading, 1)[0]
        is_assembled = node.op is Op.ASSEMBLE
        out = (self.caller.zeros if is_assembled else self.caller.empty)(
            (*leading, *node.shape), dtype
        )
        parts = zip(node.args, node.detail, strict=True) if is_assembled else [(node, None)]
        for part, layout in parts:
            self._fill(part, layout, known, out, rows)
        return known.setdefault(node, out)

    def _mapping(self, ready: ReadyStep) -> Mapping:
        if self.state is None or ready.step.over in (Over.ROWS, Over.COLUMNS):
            return Mapping()
        is_product = self.is_product and ready.step.over is Over.EDGES
        work = ready.work._replace(is_product=is_product)
        return cast(Mapping, self.state.choice_for(Gpu(self.caller.number), work))

    def _walk(
        self,
        work: Pass,
        walk: WalkKernel,
        A: GpuMatrix,
        tasks: Tasks,
        inputs: list[Any],
        outputs: list[DeviceArray],
        fault: Any,
    ) -> None:
        form, piece_count = walk.form, 0 if tasks.pieces is None else len(tasks.pieces)
        blocks, groups = -(-tasks.size * form.team // form.threads), form.threads // form.lanes
        totals = [k for k, result in enumerate(work.results) if result.how == "total"]
        if walk.loops_over_tasks:
            size = sum(outputs[k].size for k in totals) * self.real.itemsize * groups
            blocks = min(blocks, _RESIDENT_BLOCKS, _TOTALS_BYTES // (size + 1) + 1)
        written = list(outputs)
        for k in totals:
            written[k] = self.caller.zeros((blocks * groups, outputs[k].size), self.real)
        partials = None
        if piece_count and walk.registers:
            partials = self.caller.empty(
                (piece_count * walk.tiles, walk.registers, form.lanes), self.real
            )
        common = {"indptr": A.indptr, "ids": A.edge_ids, "partials": partials and partials.array}
        for k, out in enumerate(written):
            common |= with_stride(f"out{k}" if k < len(work.results) else "residual", out)
        hubs, indices = mapping.with_hubs(A, walk.hubs) if walk.hubs else (None, A.indices)
        launch(
            walk.source,
            "walk",
            (blocks, walk.tiles),
            form.threads,
            indices=indices,
            rows=tasks.rows,
            pieces=tasks.pieces,
            hubs=hubs,
            fault=fault,
            tasks=tasks.size,
            piece_count=piece_count,
            longest=tasks.longest,
            hub_count=0 if hubs is None else len(hubs),
            **common,
            **_arguments(work.inputs, inputs, walk.packed),
        )
        if partials is not None:
            count = len(tasks.splits)
            grid = -(-count * WARP // form.threads), walk.tiles
            common |= {"splits": tasks.splits, "tasks": count}
            launch(walk.source, "combine", grid, form.threads, **common)
        for k in totals:
            tape.perform(_add_rows, outputs[k].array, written[k].array)

    def _by_cusparse(
        self, ready: ReadyStep, chosen: Mapping, A: GpuMatrix, inputs: list[Any], out: DeviceArray
    ) -> bool:
        """Multiply in cuSPARSE, or else note on the plan that our own kernel runs in its place."""
        state, leaves = self.state, ready.step.work.inputs
        assert state is not None
        if self.is_product and ready.step.over is Over.EDGES:
            (X,) = (each for leaf, each in zip(leaves, inputs, strict=True) if leaf.side == COLUMN)
            takes = state.kept("cuSPARSE takes", lambda: cusparse.takes(state.structure.features))
            if takes and cusparse.multiply(A, X, out, chosen.cusparse):
                return True
        state.refused.add(chosen)
        return False

    def _launch(
        self, ready: ReadyStep, A: GpuMatrix, inputs: list[Any], outputs: list[DeviceArray]
    ) -> None:
        work, chosen = ready.step.work, self._mapping(ready)
        if chosen.cusparse and self._by_cusparse(ready, chosen, A, inputs, outputs[0]):
            return
        fault = cupy.zeros(1, np.int32) if work.checks else None
        load_bytes = math.gcd(ready.work.row_bytes, 16)
        lanes = min(ready.lanes, chosen.tile_bytes // load_bytes or WARP)
        stored, strided = _stored(inputs), _strided(inputs)

        def walk_of(team: int) -> WalkKernel:
            form = Form(
                team,
                A.edge_ids is not None,
                chosen.stages_indices,
                chosen.keeps_hubs,
                chosen.shuffles_edges,
                bool(chosen.tile_bytes),
                lanes,
                strided=strided,
            )
            return ready.walk(stored, form)

        def threads_at_once(team: int) -> int:
            walk = walk_of(team)
            return resident_threads(walk.source, "walk", walk.form.threads)

        for tasks in mapping.tasks_for(A, chosen, lanes, threads_at_once):
            self._walk(work, walk_of(tasks.team), A, tasks, inputs, outputs, fault)
        if fault is not None and int(fault[0]):
            lengths = " and ".join(str(check.detail) for check in work.checks)
            raise ValueError(
                f"fn indexes out of range on some edge; expected an index under {lengths}"
            )

    def _matrix_for(self, over: Over, is_backward: bool) -> tuple[GpuMatrix, bool]:
        """Return the matrix that a pass walks, and whether it leaves out any vertices."""
        A = self.A
        if over is Over.EDGES:
            return A, False
        if not is_backward:
            return one_edge_each(A.shape[over is Over.COLUMNS]), False
        A = A if over is Over.ROWS else A.transposed()
        if over is Over.TRANSPOSE:
            return A, False
        used = A.kept(
            "used", lambda: one_edge_each(0, cupy.flatnonzero(A.lengths).astype(np.int32))
        )
        return used, used.nnz < A.shape[0]

    def steps(
        self, steps: list[ReadyStep], known: Arrays, residual: Any, is_backward: bool
    ) -> None:
        lengths = (), self.A.shape[:1], self.A.shape[1:], (self.A.nnz,)
        for ready in steps:
            step = ready.step
            inputs = [_as_read(self.evaluate(node, known)) for node in step.inputs]
            matrix, is_partial = self._matrix_for(step.over, is_backward)
            for node in step.outputs:
                if node not in known:
                    new = (
                        self.caller.zeros
                        if is_partial or node.side == SHARED
                        else self.caller.empty
                    )
                    known[node] = new((*lengths[node.side], *node.shape), self.real)
            outputs = [known[node] for node in step.outputs] + [residual] * step.work.keeps_residual
            self._launch(ready, matrix, inputs, outputs)

    def forward(self, request: Request, arrays: Arrays, out: DeviceArray, residual: Any) -> Arrays:
        """Fill `out`, which is plain, and `residual` if given. Return what `backward` needs."""
        if self.A.nnz == 0 or out.size == 0:
            for each in (out, residual or out):
                each.array.fill(0)
            return {}
        program, steps, _ = _ready(request, None)
        known, kept = arrays | {program.result: out}, program.stored
        if program.residual is not None:
            residual = residual or self.caller.empty(
                (self.A.shape[0], *program.residual.shape), self.real
            )
            known[program.residual] = residual
            kept = {*kept, program.residual, *[program.result] * (program.score is not None)}
        self.steps(steps, known, residual, is_backward=False)
        return {node: known[node] for node in kept}

    def backward(
        self,
        request: Request,
        arrays: Arrays,
        kept: Arrays,
        gradient: DeviceArray,
        wanted: frozenset[Node],
    ) -> Arrays:
        if self.A.nnz == 0 or gradient.size == 0:
            return {}
        program, steps, gradients = _ready(request, wanted)
        known = arrays | kept | {program.result_gradient: gradient}
        if request.how == "mean":
            known[program.counts] = DeviceArray(self.A.lengths)
        self.steps(steps, known, None, is_backward=True)
        found = {leaf: self.evaluate(node, known) for leaf, node in gradients.items()}
        return {leaf: each for leaf, each in found.items() if isinstance(each, DeviceArray)}
