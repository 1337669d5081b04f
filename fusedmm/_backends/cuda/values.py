"""The CUDA for one edge's values. A group of lanes shares the edge, with features across lanes.

A node is written element by element, at an index. Element-wise nodes pass the index down and views
change it, so they need no memory. A sum over all of a node, or over heads that line up with the
lanes, is a tree of shuffles. Any other is computed first, and staged in shared memory.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusedmm._backends.code import Code, Value
from fusedmm._backends.cpu.codegen.formulas import ON_INTEGERS
from fusedmm._ir import expression as ir
from fusedmm._ir.expression import Kind, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.views import View, contiguous

TYPES = {Kind.BOOL: "bool", Kind.INTEGER: "int64", Kind.REAL: "real"}
BARRIERS = (Op.SUM, Op.MAX, Op.ASSEMBLE)

_FORMULAS = {
    **ON_INTEGERS,
    **{op: f"fm_{op.value}({{}}, {{}})" for op in (Op.MAXIMUM, Op.MINIMUM, Op.SAME_BITS)},
    Op.LOGICAL_AND: "{} && {}",
    Op.LOGICAL_OR: "{} || {}",
    Op.LOGICAL_NOT: "!{}",
}
_ON_REALS = {
    **{
        op: f"{op.value}({{}})"
        for op in (Op.SQRT, Op.EXP, Op.LOG, Op.LOG1P, Op.TANH, Op.SIN, Op.COS, Op.ERF)
    },
    **{op: f"fm_{op.value}({{}}, {{}})" for op in (Op.FLOOR_DIVIDE, Op.REMAINDER)},
    Op.DIVIDE: "{} / {}",
    Op.ROOT: "sqrt({})",
    Op.ABSOLUTE: "fabs({})",
    Op.SIGN: "fm_sign({})",
    Op.EXPIT: "fm_expit({})",
    Op.DRAW: "fm_draw({}, {}, {})",
    Op.POWER: "pow({}, {})",
}


class At(NamedTuple):
    """Element ``(first + step) // divisor``.

    With a `width`, the group's lanes hold consecutive runs of that many, out of `size`.
    """

    first: Value
    step: int = 0
    divisor: int = 1
    width: int = 0
    size: int = 0

    def coarser(self, times: int) -> "At":
        divisor = self.divisor * times
        shared_by = math.gcd(divisor, self.width or 1)
        return self._replace(step=self.step - self.step % shared_by, divisor=divisor)

    def __str__(self) -> str:
        text = f"({self.first} + {self.step})" if self.step else self.first.text
        return text if self.divisor == 1 else f"{text} / {self.divisor}"


ORIGIN = At(Value("0"))


class Run(NamedTuple):
    """One lane's elements of a chunk. Past the end, they repeat the last ones and are not valid."""

    elements: list[At]
    is_valid: str

    @property
    def first(self) -> Value:
        return self.elements[0].first


class Source(NamedTuple):
    """Where a node's elements lie. Without a `c_type`, `place` is the one element itself."""

    place: Value
    c_type: str | None
    # Loads the elements of several edges before any is used. It takes a pack, its index and size.
    load_ahead: Callable[[str, str, int], Value] | None = None


class ComputeFirst(Exception):
    """This node is read in a way that needs it finished beforehand."""

    def __init__(self, node: Node) -> None:
        self.node = node


@functools.lru_cache(maxsize=1024)
def as_sum(product: Node) -> Node:
    vector, weights = product.args
    terms = ir.apply(Op.MULTIPLY, ir.reshape(vector, (*vector.shape, 1)), weights)
    return ir.reduce(Op.SUM, terms, [len(terms.shape) - 2])


def trailing_run(node: Node) -> int:
    """Count the neighbouring elements that a sum or maximum takes, or 0 if they lie apart."""
    (arg,) = node.args
    first = min(axis for axis in node.detail if arg.shape[axis] > 1)
    count = arg.size // node.size
    return count if math.prod(arg.shape[first:]) == count else 0


def offset_in(layout: View, index: str) -> str:
    terms = [str(layout.offset)] * bool(layout.offset)
    for axis, (length, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
        if stride:
            terms.append(f"{index} / {math.prod(layout.shape[axis + 1 :])} % {length} * {stride}")
    return " + ".join(terms) or "0"


def _spread_over(node: Node) -> int:
    """Return how often a view repeats each element in a row, or 0 if it does anything else."""
    (arg,), layout = node.args, node.detail
    moving = max((axis + 1 for axis, stride in enumerate(layout.strides) if stride), default=0)
    leading = layout.only(range(moving))
    is_whole = leading == contiguous(leading.shape) and math.prod(leading.shape) == arg.size
    return node.size // arg.size if is_whole else 0


class Values:
    def __init__(self, code: Code, lanes: int, widest: int, is_narrow: bool = False) -> None:
        self.code, self.lanes, self.widest, self.is_narrow = code, lanes, widest, is_narrow
        self.sources: dict[Node, Source] = {}
        self.packed: dict[Node, int] = {}  # how many elements each is loaded in at once
        self._known: dict[tuple[Node, At], Value] = {}

    def width_for(self, size: int) -> int:
        return math.gcd(size, self.widest)

    def chunks_in(self, size: int) -> int:
        return -(-size // (self.width_for(size) * self.lanes))

    def most_chunks(self, size: int) -> int:
        """Return the most chunks that a lane holds in registers."""
        return 1 if self.is_narrow else min(8 // self.width_for(size), 4)

    def run_of(self, size: int, chunk: Value) -> Run:
        width = self.width_for(size)
        first = self.code.let("int", f"({chunk} * {self.lanes} + lane) * {width}", chunk.depth, "i")
        is_valid = f"{first} < {size}"
        if chunk.text.isdecimal() and (int(chunk.text) + 1) * self.lanes * width <= size:
            is_valid = "true"
        else:
            first = self.code.let("int", f"fm_minimum({first}, {size - width})", chunk.depth, "i")
        return Run([At(first, step, 1, width, size) for step in range(width)], is_valid)

    def runs(self, size: int) -> Iterator[Run]:
        """Yield runs that cover all elements. What is written for each may land in a loop."""
        chunks = self.chunks_in(size)
        if chunks <= self.most_chunks(size):
            yield from (self.run_of(size, Value(str(chunk))) for chunk in range(chunks))
            return
        chunk = self.code.name("chunk")
        with self.code.block(f"for (int {chunk} = 0; {chunk} < {chunks}; {chunk}++)") as depth:
            yield self.run_of(size, Value(chunk, depth))

    def at(self, expression: str, depth: int) -> At:
        return At(self.code.let("int", expression, depth, "i"))

    def let(self, node: Node, expression: str, *reads: Value) -> Value:
        return self.code.let(TYPES[node.kind], expression, max([0, *(v.depth for v in reads)]))

    def __call__(self, node: Node, at: At = ORIGIN) -> Value:
        key = node, ORIGIN if node.size == 1 else at
        if key not in self._known:
            self._known[key] = self._compute(*key)
        return self._known[key]

    def _load(self, node: Node, at: At) -> Value:
        place, c_type, load_ahead = self.sources[node]
        if c_type is None:
            return self.let(node, place.text, place)
        count, index, step = 1, str(at), 0
        if at.width > 1 and at.divisor == 1:
            count, index, step = at.width, at.first.text, at.step
            self.packed[node] = count
        pack = f"fm_pack<{c_type}, {count}>"
        if load_ahead is not None and at.first.depth < place.depth:
            loaded = load_ahead(pack, index, count)
        else:
            depth = max(place.depth, at.first.depth)
            loaded = self.code.let(pack, f"*(const {pack} *)({place} + {index})", depth)
        return self.let(node, f"fm_read({loaded}.at[{step}])", loaded)

    def _compute(self, node: Node, at: At) -> Value:
        op = node.op
        if node in self.sources:
            return self._load(node, at)
        if op in (Op.CONSTANT, Op.COUNTING):
            return self.let(node, repr(node.detail + 0) if op is Op.CONSTANT else str(at), at.first)
        if op is Op.PRODUCT:
            return self(as_sum(node), at)
        if op is Op.VIEW:
            if times := _spread_over(node):
                return self(node.args[0], at.coarser(times))
            return self(node.args[0], self.at(offset_in(node.detail, str(at)), at.first.depth))
        if op is Op.TAKE:
            position = self(node.args[1])
            depth = max(position.depth, at.first.depth)
            return self(node.args[0], self.at(f"{position} * {node.size} + {at}", depth))
        if op in BARRIERS:
            if at.size == node.args[0].size == at.divisor * node.size and self.lines_up(node):
                return self._across_head(node, at)
            raise ComputeFirst(node)
        args = [self(arg, at) for arg in node.args]
        if op is Op.INDEX:
            return self.let(node, f"fm_index_within({args[0]}, {node.detail})", *args)
        on_reals = _ON_REALS.get(op) if node.kind is Kind.REAL else None
        return self.let(node, (on_reals or _FORMULAS[op]).format(*args), *args)

    def lines_up(self, node: Node) -> bool:
        """Return whether each sum takes the runs of a power of two of lanes."""
        if node.op is Op.ASSEMBLE:
            return False
        lanes, rest = divmod(trailing_run(node), self.width_for(node.args[0].size))
        return not rest and lanes.bit_count() == 1 and lanes <= self.lanes

    def joined(self, node: Node, parts: list[Value]) -> Value:
        """Combine the terms of a sum or a maximum in a tree."""
        if len(parts) == 1:
            return parts[0]
        halves = [self.joined(node, half) for half in (parts[::2], parts[1::2])]
        return self.let(node, joining(node).format(*halves), *halves)

    def across(self, node: Node, lanes: int, part: Value) -> Value:
        return self.let(node, f"fm_{node.op.value}_across<{lanes}>(group, {part})", part)

    def _across_head(self, node: Node, at: At) -> Value:
        own = [self(node.args[0], at._replace(step=step, divisor=1)) for step in range(at.width)]
        return self.across(node, at.divisor // at.width, self.joined(node, own))


def joining(node: Node) -> str:
    return "{} + {}" if node.op is Op.SUM else "fm_maximum({}, {})"
