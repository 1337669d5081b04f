"""A stage's loops while they are being written, and the C that reads and computes inside them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fusedmm._backends.code import Code, Value
from fusedmm._core.aliases import DType
from fusedmm._ir.expression import Node

from .formulas import integer_formula, vector_formula
from .stages import ACROSS_EDGES, Place, Stage
from .target import Target

_CACHE_LINE = 64


def c_type(dtype: DType) -> str:
    if dtype.kind in "biu":
        return f"{'' if dtype.kind == 'i' else 'u'}int{8 * dtype.itemsize}_t"
    return "fm_element" if dtype.itemsize == 2 else "fm_real"


class Span(NamedTuple):
    """The part of an axis that the innermost loop's body covers."""

    counter: Value | None
    start: int
    length: int


class Slot(NamedTuple):
    """One vector of the body: its place within the spans, its lanes in use, and its edge."""

    steps: tuple[int, ...]
    used: int
    edge: int = 0

    def moved(self, axis: int, by: int) -> "Slot":
        if axis == ACROSS_EDGES:
            return self._replace(edge=self.edge + by)
        steps = tuple(step + by * (k == axis) for k, step in enumerate(self.steps))
        return self._replace(steps=steps)


class Nest:
    def __init__(
        self, stage: Stage, target: Target, code: Code, table: Callable[[str, int], int]
    ) -> None:
        self.stage, self.target, self.code, self._table = stage, target, code, table
        self._spans: dict[int, Span] = {}
        self._edge_depth, self._row_depth = 0, 0

    def field(self, name: str, c_type: str = "ptrdiff_t") -> Value:
        """Copy a field of the block to a local.

        The compiler must otherwise assume that any store changes it.
        """
        return self.code.let(c_type, f"block->{name}", 0, name.rpartition(".")[2])

    def tiles(self, widths: dict[int, int]) -> Iterator[None]:
        """Write the caller's body for the whole tiles of these axes, and again for each rest."""
        if not widths:
            yield
            return
        (axis, width), *others = widths.items()
        whole, rest = divmod(self.stage.shape[axis], width)
        for start, count, length in ((0, whole, width), (whole * width, int(rest > 0), rest)):
            if count > 1:
                k = self.code.name("k")
                with self.code.block(
                    f"for (ptrdiff_t {k} = 0; {k} < {whole * width}; {k} += {width})"
                ):
                    self._spans[axis] = Span(Value(k, self.code.depth), 0, length)
                    yield from self.tiles(dict(others))
            elif count:
                self._spans[axis] = Span(None, start, length)
                yield from self.tiles(dict(others))
        del self._spans[axis]

    def slots(self, axes: "list[int] | tuple[int, ...]", within: Slot | None = None) -> list[Slot]:
        """Return the vectors that cover these axes' spans."""
        lanes, lane_axis = self.target.lanes, self.stage.lane_axis
        first = within or Slot((0,) * len(self.stage.shape), lanes)
        ranges = [range(0, self._spans[k].length, lanes if k == lane_axis else 1) for k in axes]
        slots = []
        for steps in itertools.product(*ranges):
            slot = first
            for axis, step in zip(axes, steps, strict=True):
                slot = slot.moved(axis, step)
                if axis == lane_axis:
                    slot = slot._replace(used=min(lanes, self._spans[axis].length - step))
            slots.append(slot)
        return slots

    @contextlib.contextmanager
    def each_edge(self, step: int = 1, end: str = "") -> Iterator[None]:
        end = end or self.field("edges").text
        with self.code.block(f"for (ptrdiff_t e = 0; e < {end}; e += {step})") as self._edge_depth:
            yield

    @contextlib.contextmanager
    def each_row(self) -> Iterator[None]:
        end = f"{self.field('rows')} + {self.field('is_open')}"
        with self.code.block(
            f"for (ptrdiff_t row = 0, e = 0; row < {end}; row++)"
        ) as self._row_depth:
            yield
        self._row_depth = 0

    @contextlib.contextmanager
    def each_edge_of_row(self) -> Iterator[None]:
        header = f"for (ptrdiff_t stop = {self.field('stops', 'const int *')}[row]; e < stop; e++)"
        with self.code.block(header) as self._edge_depth:
            yield

    def _start(self, place: Place, edge: str) -> Value:
        """Return the address of the place's buffer, or of its row for this edge."""
        source, code = place.source, self.code
        if source == "scratch":
            return Value(f"({self.field('scratch', 'char *')} + {place.number})")
        if source in ("scores", "weights", "totals", "carry"):
            return self.field(source, "char *")
        if source == "shared":
            return self.field(f"operands[{place.number}].data", "char *")
        if source == "row" and self._row_depth:
            data = self.field(f"operands[{place.number}].data", "char *")
            stride = self.field(f"operands[{place.number}].stride")
            return Value(
                f"({data} + ({self.field('first_row')} + row) * {stride})", self._row_depth
            )
        table = f"block->tables[{self._table(source, place.number)}]"
        if source in ("value", "id"):
            return code.let("const void *", table, 0, "table")
        addresses = code.let("char *const *", table, 0, "table")
        return Value(f"{addresses}[e{edge}]", self._edge_depth)

    def address(self, place: Place, slot: Slot, ahead: str = "") -> tuple[Value, int]:
        """Return a pointer into a place, and the slot's constant offset from it."""
        start = self._start(place, f" + {slot.edge}" * bool(slot.edge) + ahead)
        offset = place.layout.offset + slot.edge * place.edge_stride
        terms = [(Value("e", self._edge_depth), place.edge_stride)]
        terms += [(self.scalar(at, Slot((), 1, slot.edge)), stride) for at, stride in place.moves]
        for step, (axis, stride) in zip(slot.steps, enumerate(place.layout.strides), strict=False):
            if stride:
                counter, first, _ = self._spans[axis]
                offset += (first + step) * stride
                terms += [(counter, stride)] if counter else []

        pointer = f"{c_type(place.dtype)} *"
        text, depth = f"({pointer}){start}", start.depth
        for count, stride in sorted(terms, key=lambda term: term[0].depth):
            if stride and count.depth > depth:
                text, depth = self._pointer(pointer, text, depth, start).text, count.depth
            text += f" + {count} * {stride}" if stride else ""
        return self._pointer(pointer, text, depth, start), offset

    def _pointer(self, pointer: str, text: str, depth: int, start: Value) -> Value:
        if depth and depth == start.depth and "*" in text[len(pointer) + 2 :]:
            text = f"({pointer})fm_opaque({text})"
        return self.code.let(pointer, text, depth, "p")

    def scalar(self, place: Place, slot: Slot) -> Value:
        pointer, offset = self.address(place, slot)
        text = f"{pointer}[{offset}]"
        if place.dtype.kind in "biu":
            return Value(f"(int64_t){text}", pointer.depth)
        return Value(f"fm_widen_one({text})" if place.dtype.itemsize == 2 else text, pointer.depth)

    def first_of_row(self, place: Place) -> str:
        """Read a table's real for the row's first edge, before the loop over its edges."""
        return f"((const fm_real *){self._start(place, '')})[e]"

    def lane_stride(self, place: Place) -> int | None:
        """Return the stride between two lanes' elements, or None if they may lie anywhere."""
        if self.stage.lane_axis != ACROSS_EDGES:
            return place.layout.strides[self.stage.lane_axis]
        if place.is_same_for_all_edges:
            return 0
        return place.edge_stride if place.edge_stride and not place.moves else None

    def load(self, place: Place, slot: Slot) -> Value:
        stride = self.lane_stride(place)
        if stride == 0 or slot.used == 1:
            one = self.scalar(place, slot)
            return Value(f"fm_splat({one})", one.depth)
        if stride != 1:
            axis = self.stage.lane_axis
            lanes = [self.scalar(place, slot.moved(axis, k)) for k in range(slot.used)]
            return Value(f"(fm_vec){{{', '.join(map(str, lanes))}}}", lanes[0].depth)
        pointer, offset = self.address(place, slot)
        verb = "fm_read" if place.dtype.itemsize == 2 else "fm_load"
        if slot.used < self.target.lanes:
            return Value(f"{verb}_first({pointer} + {offset}, {slot.used})", pointer.depth)
        return Value(f"{verb}({pointer} + {offset})", pointer.depth)

    def store(self, place: Place, slot: Slot, vector: object) -> None:
        pointer, offset = self.address(place, slot)
        verb = "fm_write" if place.dtype.itemsize == 2 else "fm_store"
        stride = self.lane_stride(place) or 1
        if stride != 1:
            held = self.code.let("fm_vec", str(vector), self.code.depth)
            for k in range(slot.used):
                self.code.line(f"{pointer}[{offset + k * stride}] = {held}[{k}];")
        elif slot.used == 1 and place.dtype.itemsize > 2:
            self.code.line(f"{pointer}[{offset}] = ({vector})[0];")
        elif slot.used < self.target.lanes:
            self.code.line(f"{verb}_first({pointer} + {offset}, {vector}, {slot.used});")
        else:
            self.code.line(f"{verb}({pointer} + {offset}, {vector});")

    def prefetch(self, places: list[Place], slots: list[Slot]) -> None:
        """Prefetch, for a later edge, the cache lines that these slots read of each place."""
        ahead, lines = self.field("ahead"), []
        with self.code.block(f"if ({ahead})") as depth:
            own_depth, self._edge_depth = self._edge_depth, depth
            for place in places:
                size = place.dtype.itemsize
                pointer, _ = self.address(place, slots[0], f" + {ahead}")
                offsets = [self.address(place, slot, f" + {ahead}")[1] * size for slot in slots]
                first, last = min(offsets), max(offsets) + slots[-1].used * size - 1
                wanted = sorted({first + (k - first) // _CACHE_LINE * _CACHE_LINE for k in offsets})
                # A row that is not aligned ends in one more line.
                lines += [(pointer, at) for at in (*wanted, last)]
            for pointer, at in lines:
                self.code.line(f"fm_prefetch((const char *){pointer} + {at});")
            self._edge_depth = own_depth

    def evaluate(self, slot: Slot, nodes: tuple[Node, ...] | None = None) -> dict[Node, Value]:
        """Write the C for the stage's nodes at one slot, and return each node's value."""
        on_integers = self.stage.is_on_integers
        values: dict[Node, Value] = {}
        for node in self.stage.nodes if nodes is None else nodes:
            place = self.stage.reads.get(node)
            if place is not None:
                value = self.scalar(place, slot) if on_integers else self.load(place, slot)
            else:
                formula = integer_formula if on_integers else vector_formula
                value = formula(node, [values[arg] for arg in node.args])
            kind = "int64_t" if on_integers else "fm_bits" if value.is_mask else "fm_vec"
            values[node] = self.code.let(kind, value.text, value.depth)
        return values
