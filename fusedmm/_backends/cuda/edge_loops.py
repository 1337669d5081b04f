"""The loops in which a team's groups of lanes take a task's edges. Each defines `edge` and `index`.

In all of them a group meets its edges in rising order, from ``begin + rank / lanes`` on.
"""

import contextlib
from collections.abc import Iterator

from fusedmm._backends.code import Code, Value

WARP = 32


class InFlight:
    """The usual loop. A step loads all that several edges need, and only then uses any of it.

    The compiler would not move a load above the shuffles of the edge before. A row's last edges
    are a step too, whose loads are under predicates.
    """

    def __init__(self, code: Code, team: int, lanes: int, edges: int) -> None:
        self.code, self.lanes, self.groups, self.edges = code, lanes, team // lanes, edges
        self.loaded_bytes = 0  # for one edge, by one lane
        self._arrays: dict[str, Value] = {}
        is_taken = f"!is_last || (k < {edges - 1} && first + k * {self.groups} < end)"
        self._each = f'_Pragma("unroll") for (int k = 0; k < {edges}; k++) if ({is_taken})'

    @contextlib.contextmanager
    def each_edge(self) -> Iterator[int]:
        code, span = self.code, (self.edges - 1) * self.groups
        code.line(f"int first = begin + rank / {self.lanes};")
        kinds = f'_Pragma("unroll") for (int is_last = 0; is_last < {1 + bool(span)}; is_last++)'
        steps = f"for (; first < end - (is_last ? 0 : {span}); first += {span + self.groups})"
        with code.block(f'{kinds} _Pragma("unroll 1") {steps}') as self._depth:
            code.line(f"#define STEP_EDGE (first + k * {self.groups})")
            index = self.load("int", f"(indices + first)[k * {self.groups}]", 0)
            self.index = index.text
            with code.block(self._each) as depth:
                code.line(f"const int edge = STEP_EDGE, index = {index};")
                yield depth
            code.line("if (is_last) break;")

    def load(self, c_type: str, expression: str, size: int) -> Value:
        """Evaluate an expression of `k` for each edge of the step, before the first is used."""
        if expression not in self._arrays:
            name = self.code.name("ahead")
            self.code.line(f"{c_type} {name}[{self.edges}] = {{}};", self._depth)
            self.code.line(f"{self._each} {name}[k] = {expression};", self._depth)
            self._arrays[expression] = Value(f"{name}[k]", self._depth + 1)
            self.loaded_bytes += size
        return self._arrays[expression]


@contextlib.contextmanager
def with_staged_indices(code: Code, team: int, lanes: int, threads: int) -> Iterator[int]:
    """Write a loop in which the team reads its indices at once, into shared memory."""
    wait = "__syncthreads();" if team > WARP else "__syncwarp(team);"
    code.line(f"__shared__ int staged_indices[{threads}];")
    with code.block(f"for (int first = begin; first < end; first += {team})"):
        code.line(wait)
        code.line("if (first + rank < end) staged_indices[threadIdx.x] = indices[first + rank];")
        code.line(wait)
        count = f"fm_minimum({team}, end - first)"
        with code.block(f"for (int k = rank / {lanes}; k < {count}; k += {team // lanes})") as at:
            code.line("const int edge = first + k, index = staged_indices[threadIdx.x - rank + k];")
            yield at


@contextlib.contextmanager
def by_shuffles(
    code: Code, team: int, lanes: int, edges: int, numbers: dict[str, str]
) -> Iterator[int]:
    """Write a loop in which each thread loads one edge's numbers, so that loads coalesce.

    `numbers` has the name that each gets, and the expression that loads it for the edge `loaded`.
    """
    with code.block(f"for (int first = begin; first < end; first += {team})"):
        code.line("const int loaded = fm_minimum(first + rank, end - 1);")
        code.line("const int loaded_index = indices[loaded];")
        for name, expression in numbers.items():
            code.line(f"const real own_{name} = fm_read({expression});")
        code.line(f"const int count = fm_minimum({team}, end - first);")
        steps = f"for (int step = 0; step < count; step += {team // lanes})"
        with code.block(f'_Pragma("unroll {edges}") {steps}'):
            code.line(f"const int k = step + rank / {lanes}, edge = first + k;")
            code.line(f"const int index = __shfl_sync(team, loaded_index, k, {team});")
            for name in numbers:
                code.line(f"const real {name} = __shfl_sync(team, own_{name}, k, {team});")
            with code.block("if (k < count)") as depth:
                yield depth
