"""The sums, maxima and concatenations of one edge that must be finished before they are read."""

from fusedmm._backends.code import Value
from fusedmm._ir.expression import Kind, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.views import contiguous

from .values import TYPES, At, Source, Values, joining, offset_in, trailing_run

_STAGED_ALIGNMENT = 16


def _start(values: Values, node: Node) -> str:
    lowest = "-fm_infinity()" if node.kind is Kind.REAL else "-0x7fffffffffffffffLL - 1"
    nothing = lowest if node.op is Op.MAX and node.kind is not Kind.BOOL else "0"
    return values.code.variable(TYPES[node.kind], nothing, "total")


def by_one_thread(
    values: Values, node: Node, index: Value, first: str = "0", step: int = 1
) -> Value:
    """Write a loop for one element of a sum or maximum, taking every `step`th term."""
    code, (arg,) = values.code, node.args
    whole, kept = contiguous(arg.shape), [a for a in range(len(arg.shape)) if a not in node.detail]
    total, k = _start(values, node), code.name("k")
    start = code.let("int", offset_in(whole.only(kept), index.text), index.depth, "i")
    with code.block(
        f"for (int {k} = {first}; {k} < {arg.size // node.size}; {k} += {step})"
    ) as depth:
        term = values(arg, values.at(f"{start} + {offset_in(whole.only(node.detail), k)}", depth))
        code.line(f"{total} = {joining(node).format(total, term)};")
    return Value(total, code.depth)


def _to_one_number(values: Values, node: Node) -> None:
    code, total = values.code, _start(values, node)
    for run in values.runs(node.args[0].size):
        part = values.joined(node, [values(node.args[0], at) for at in run.elements])
        code.line(f"if ({run.is_valid}) {total} = {joining(node).format(total, part)};")
    values.sources[node] = Source(values.across(node, values.lanes, Value(total, code.depth)), None)


def _assemble(values: Values, node: Node, staged: str) -> None:
    code = values.code
    if sum(part.size for part in node.args) < node.size:
        code.line(f"for (int k = lane; k < {node.size}; k += {values.lanes}) {staged}[k] = 0;")
        code.line("__syncwarp(group);")
    for part, layout in zip(node.args, node.detail, strict=True):
        for run in values.runs(part.size):
            for at in run.elements:
                place = offset_in(layout, str(at))
                code.line(f"if ({run.is_valid}) {staged}[{place}] = {values(part, at)};")


def _reduce(values: Values, node: Node, staged: str) -> None:
    code, count, lanes = values.code, trailing_run(node), values.lanes
    if values.lines_up(node):
        for run in values.runs(node.args[0].size):
            at: At = run.elements[0].coarser(count)
            is_first = f"{run.is_valid} && {run.first} % {count} == 0"
            code.line(f"if ({is_first}) {staged}[{at}] = {values(node, at)};")
        return
    own = code.name("own")
    if 2 * node.size > lanes and count < 2 * lanes:
        with code.block(f"for (int {own} = lane; {own} < {node.size}; {own} += {lanes})") as depth:
            code.line(f"{staged}[{own}] = {by_one_thread(values, node, Value(own, depth))};")
        return
    with code.block(f"for (int {own} = 0; {own} < {node.size}; {own}++)") as depth:
        part = by_one_thread(values, node, Value(own, depth), "lane", lanes)
        code.line(f"if (lane == 0) {staged}[{own}] = {values.across(node, lanes, part)};")


def compute_first(values: Values, node: Node, groups: int, real_bytes: int) -> int:
    """Make the node a source. Return the bytes of shared memory that a block needs for it."""
    if node.size == 1 and node.op is not Op.ASSEMBLE:
        _to_one_number(values, node)
        return 0
    code, c_type = values.code, TYPES[node.kind]
    room = -(-node.size // values.widest) * values.widest
    memory = code.name("staged")
    code.line(f"__shared__ __align__({_STAGED_ALIGNMENT}) {c_type} {memory}[{groups}][{room}];")
    own = f"{memory}[threadIdx.x / {values.lanes}]"
    code.line("__syncwarp(group);")  # the last edge's readers
    (_assemble if node.op is Op.ASSEMBLE else _reduce)(values, node, own)
    code.line("__syncwarp(group);")
    values.sources[node] = Source(Value(own, code.depth), c_type)
    return groups * room * (1, 8, real_bytes)[node.kind] + _STAGED_ALIGNMENT
