"""The loops of each kind of stage. Tiles of the kept axes are outermost, then come the edges."""

import contextlib
import math
from collections.abc import Callable, Iterator

from fusedmm._backends.code import Value
from fusedmm._ir.operations import Op

from .formulas import as_vector
from .nest import Nest, Slot
from .stages import ACROSS_EDGES, Place
from .target import JAMMED_EDGES

_LOWEST = "fm_splat(-INFINITY)"
_EMPTY = {"sum": "fm_splat(0)", "max": _LOWEST}


class Loops:
    """Writes the loops of one stage."""

    def __init__(
        self, nest: Nest, first_reads: list[Place], reserve: Callable[[int], int], capacity: int
    ) -> None:
        self.nest, self.stage, self.code, self.target = nest, nest.stage, nest.code, nest.target
        self._first_reads, self._reserve, self._capacity = first_reads, reserve, capacity

    def _most_vectors(self, holds_sums: bool) -> int:
        """Return the most vectors in a tile.

        Long formulas get short tiles: they need the registers, and gain little by unrolling.
        """
        streams = sum(bool(self.nest.lane_stride(place)) for place in self.stage.reads.values())
        arithmetic = self.stage.arithmetic
        if arithmetic <= 2:
            return 8 if holds_sums and (streams > 1 or arithmetic > 1) else 16
        return 8 if arithmetic <= 8 else 4 if arithmetic <= 64 else 2 if arithmetic <= 256 else 1

    def _widths(self, axes: list[int], vectors: int) -> dict[int, int]:
        """Size a tile of about that many vectors: along the lanes, then the next axis out."""
        widths = dict.fromkeys(axes, 1)
        for axis in sorted(axes, key=lambda axis: (axis != self.stage.lane_axis, -axis))[:2]:
            length = self.stage.shape[axis]
            if axis == self.stage.lane_axis:
                widths[axis] = self.target.even_tile(length, vectors)
                vectors //= self.target.vectors_in(widths[axis])
            else:
                widths[axis] = math.ceil(length / math.ceil(length / vectors))
                vectors //= widths[axis]
        return widths

    def _prefetch(self, slots: list[Slot]) -> None:
        if self._first_reads:
            self.nest.prefetch(self._first_reads, slots)

    def _value(self, slot: Slot) -> str:
        return as_vector(self.nest.evaluate(slot)[self.stage.nodes[-1]])

    def _accumulate(
        self, total: str, slot: Slot, reduction: str = "sum", is_first: bool = False
    ) -> None:
        stage, root = self.stage, self.stage.nodes[-1]
        is_ragged = stage.lane_axis in stage.reduced and slot.used < self.target.lanes
        if (
            reduction == "sum"
            and root.op is Op.MULTIPLY
            and root not in stage.reads
            and not (is_ragged or is_first)
        ):
            values = self.nest.evaluate(slot, stage.nodes[:-1])
            left, right = (as_vector(values[arg]) for arg in root.args)
            self.code.line(f"{total} = fm_fma({left}, {right}, {total});")
            return
        term = self._value(slot)
        if is_ragged:
            term = f"fm_select(fm_first_lanes({slot.used}), {term}, {_EMPTY[reduction]})"
        merged = f"{total} + {term}" if reduction == "sum" else f"fm_max({total}, {term})"
        self.code.line(f"{total} = {term if is_first else merged};")

    def _reduced(self, slots: list[Slot], widths: dict[int, int]) -> list[str]:
        """Write the loops over the reduced axes, and return each slot's resulting vector."""
        nest, stage, reduction = self.nest, self.stage, self.stage.reduction
        terms = math.prod(widths.values()) // (
            self.target.lanes if stage.lane_axis in widths else 1
        )
        is_unrolled = all(stage.shape[axis] <= width for axis, width in widths.items())
        # A lone sum would wait for each of its own additions.
        chains = max(1, min((2 if is_unrolled else 4) // len(slots), terms // 3))
        totals = [
            [self.code.variable("fm_vec", _EMPTY[reduction], "total") for _ in range(chains)]
            for _ in slots
        ]
        for _ in nest.tiles(widths):
            inner = [nest.slots(stage.reduced, slot) for slot in slots]
            if stage.lane_axis in stage.reduced:
                self._prefetch([slot for group in inner for slot in group])
            for k, group in enumerate(zip(*inner, strict=True)):
                for own, slot in zip(totals, group, strict=True):
                    self._accumulate(own[k % chains], slot, reduction, is_unrolled and k < chains)
        for own in totals:
            for other in own[1:]:
                merged = (
                    f"{own[0]} + {other}" if reduction == "sum" else f"fm_max({own[0]}, {other})"
                )
                self.code.line(f"{own[0]} = {merged};")
        return [own[0] for own in totals]

    @contextlib.contextmanager
    def _edges(self, step: int = 1) -> Iterator[None]:
        """Loop over the edges, row by row if that keeps a row's vectors in registers."""
        places = self.stage.reads.values()
        if step == 1 and any(p.source == "row" and self.nest.lane_stride(p) for p in places):
            with self.nest.each_row(), self.nest.each_edge_of_row():
                yield
        else:
            with self.nest.each_edge(step):
                yield

    def _is_matrix_product(self) -> bool:
        places = self.stage.reads.values()
        return (
            bool(self.stage.reduced)
            and self.stage.arithmetic <= 2
            and not any(place.moves for place in places)
            and any(place.source == "shared" and self.nest.lane_stride(place) for place in places)
        )

    def store(self) -> None:
        """Write a stage that stores a value for each edge."""
        nest, stage = self.nest, self.stage
        if stage.lane_axis in stage.reduced:
            self._store_across_lanes()
            return
        step = jammed = 1
        vectors = self._most_vectors(bool(stage.reduced))
        if stage.lane_axis == ACROSS_EDGES:
            step, vectors = self.target.lanes, min(vectors, 4)
        elif self._is_matrix_product():  # each vector of the weights serves several edges
            step = jammed = JAMMED_EDGES
            vectors = self.target.panel_vectors
        for _ in nest.tiles(self._widths(stage.kept, vectors)):
            with self._edges(step):
                slots = nest.slots(stage.kept)
                if stage.reduced:
                    slots = [slot._replace(edge=k) for k in range(jammed) for slot in slots]
                    widths = self._widths(
                        list(stage.reduced), 2 if jammed > 1 else max(1, 4 // len(slots))
                    )
                    for slot, total in zip(slots, self._reduced(slots, widths), strict=True):
                        nest.store(stage.output, slot, total)
                else:
                    self._prefetch(slots)
                    for slot in slots:
                        nest.store(stage.output, slot, self._value(slot))

    def _store_across_lanes(self) -> None:
        """Write a stage that reduces along the lanes.

        The lanes of a vector's worth of sums are added up together, which is far cheaper.
        """
        nest, stage, output, lanes = self.nest, self.stage, self.stage.output, self.target.lanes
        merge = "fm_totals" if stage.reduction == "sum" else "fm_highests"
        vectors, by_edge = self._most_vectors(False), output.edge_stride == 1
        inner = self._widths(list(stage.reduced), vectors if by_edge else max(vectors // lanes, 2))
        outer = dict.fromkeys(stage.kept, 1)
        if stage.kept and by_edge:
            outer |= self._widths(
                stage.kept[-1:], max(1, vectors * lanes // math.prod(inner.values()))
            )
        elif stage.kept:
            outer[stage.kept[-1]] = lanes
        size = self._capacity * self.target.vector_bytes
        room = self._reserve(size * math.prod(outer.values())) if by_edge else 0
        for _ in nest.tiles(outer):
            slots = nest.slots(stage.kept)
            scratch = nest.field("scratch", "char *")
            partial = [
                self.code.let("fm_vec *", f"(fm_vec *)({scratch} + {room + k * size})", 0, "lanes")
                for k in range(len(slots) * by_edge)
            ]
            with self._edges():
                totals = self._reduced(slots, inner)
                for own, total in zip(partial, totals, strict=False):
                    self.code.line(f"{own}[e] = {total};")
                if not by_edge:
                    pointer, offset = nest.address(output, slots[0])
                    merged = f"{merge}((fm_vec[]){{{', '.join(totals)}}})"
                    self.code.line(f"fm_store({pointer} + {offset}, {merged});")
            for own, slot in zip(partial, slots, strict=False):
                self.code.line(f"fm_clear_spare({own}, {nest.field('edges')});")
                with nest.each_edge(lanes):
                    pointer, offset = nest.address(output, slot)
                    self.code.line(f"fm_store({pointer} + {offset}, {merge}({own} + e));")

    def total(self) -> None:
        """Write a stage that adds each edge's value to the totals."""
        nest, stage = self.nest, self.stage
        widths = self._widths(stage.kept, self._most_vectors(True))
        is_outer_product = len(stage.kept) > 1 and stage.arithmetic <= 2 and not stage.output.moves
        if is_outer_product:
            widths = self._widths(stage.kept[-1:], self.target.panel_vectors)
            widths |= dict.fromkeys(stage.kept[:-1], 1) | self._widths(
                stage.kept[-2:-1], JAMMED_EDGES
            )
        if stage.output.moves:  # each edge adds to a row of its own
            with nest.each_edge():
                for _ in nest.tiles(widths):
                    for slot in nest.slots(stage.kept):
                        total = self.code.variable(
                            "fm_vec", nest.load(stage.output, slot).text, "total"
                        )
                        self._accumulate(total, slot)
                        nest.store(stage.output, slot, total)
            return
        for _ in nest.tiles(widths):
            slots = nest.slots(stage.kept)
            totals = [self.code.variable("fm_vec", _EMPTY["sum"], "total") for _ in slots]
            with nest.each_edge():
                if not is_outer_product:
                    self._prefetch(slots)
                for slot, total in zip(slots, totals, strict=True):
                    self._accumulate(total, slot)
            for slot, total in zip(slots, totals, strict=True):
                nest.store(stage.output, slot, f"{nest.load(stage.output, slot)} + {total}")

    def reduce_rows(self, carry: Place, residual: Place | None, ids: Place) -> None:
        """Write a stage that reduces over each row's edges.

        As in aggregate.pxi and winners.pxi, a minimum is the maximum of the negated terms.
        """
        nest, stage, code, how = self.nest, self.stage, self.code, self.stage.sink
        reduction = "max" if how in ("max", "min") else "sum"
        vectors = min(self._most_vectors(True), 4 if residual else 8 if reduction == "max" else 16)
        winners_at = self.target.vectors_in(math.prod(stage.shape)) * self.target.lanes
        carried = [carry, carry._replace(layout=carry.layout._replace(offset=winners_at))]
        for _ in nest.tiles(self._widths(stage.kept, vectors)):
            slots, earlier = nest.slots(stage.kept), nest.field("earlier_edges")
            start = code.variable("ptrdiff_t", f"-{earlier}", "start")
            totals, *winners = state = [
                [
                    code.variable("fm_vec", f"{earlier} ? {nest.load(place, slot)} : {empty}", stem)
                    for slot in slots
                ]
                for place, stem, empty in zip(
                    carried[: 2 if residual else 1],
                    ("total", "winner"),
                    (_EMPTY[reduction], "fm_splat(0)"),
                    strict=False,
                )
            ]
            with nest.each_row():
                for names in winners:  # if every term is -inf, the first edge wins
                    with code.block(f"if ({start} == e)"):
                        code.line(f"{' = '.join(names)} = fm_splat({nest.first_of_row(ids)});")
                with nest.each_edge_of_row():
                    self._prefetch(slots)
                    for k, slot in enumerate(slots):
                        if how in ("sum", "mean"):
                            self._accumulate(totals[k], slot)
                            continue
                        term = f"{'-' * (how == 'min')}{self._value(slot)}"
                        if winners:
                            own = nest.scalar(ids, slot)
                            code.line(
                                f"fm_take_if_better({term}, {own}, &{totals[k]}, &{winners[0][k]});"
                            )
                        else:
                            code.line(f"{totals[k]} = fm_max({totals[k]}, {term});")
                with code.block(f"if (row == {nest.field('rows')})"):
                    for place, names in zip(carried, state, strict=False):
                        for slot, name in zip(slots, names, strict=True):
                            nest.store(place, slot, name)
                    code.line("break;")
                for k, slot in enumerate(slots):
                    finished = (
                        totals[k] if how == "sum" else f"fm_finish_{how}({totals[k]}, e - {start})"
                    )
                    nest.store(stage.output, slot, finished)
                    code.line(f"{totals[k]} = {_EMPTY[reduction]};")
                    if residual:
                        nest.store(residual, slot, winners[0][k])
                code.line(f"{start} = e;")

    def integers(self) -> None:
        """Write a stage on integers, which takes one at a time.

        It covers the spare edges too, since other stages' lanes may index by them.
        """
        nest, stage, code = self.nest, self.stage, self.code
        edges = nest.field("edges")
        with nest.each_edge(1, f"fm_whole_vectors({edges})" if stage.sink == "store" else ""):
            for _ in nest.tiles(dict.fromkeys(stage.kept, 1)):
                slot = Slot((0,) * len(stage.shape), 1)
                total = code.variable(
                    "int64_t", "INT64_MIN" if stage.reduction == "max" else "0", "total"
                )
                for _ in nest.tiles(dict.fromkeys(stage.reduced, 1)):
                    term: Value = nest.evaluate(slot)[stage.nodes[-1]]
                    code.line(
                        f"if ({term} > {total}) {total} = {term};"
                        if stage.reduction == "max"
                        else f"{total} += {term};"
                    )
                if stage.sink == "check":
                    length = stage.output.number
                    code.line(f"if ({total} < -{length} || {total} >= {length}) return 0;")
                else:
                    pointer, offset = nest.address(stage.output, slot)
                    code.line(f"{pointer}[{offset}] = {total};")
