"""What a language model was asked to write a kernel for, and how that ended."""

from typing import NamedTuple

from fusedmm._core.pattern import SPMM_PATTERNS, Pattern

FIRST_LINE = '#line 1 "kernel.c"\n'  # what follows in a source is the model's


class Problem(NamedTuple):
    """This says what a written kernel computes. A sparse product has B's digest and no pattern."""

    pattern: Pattern | None
    width: int
    dtype: str
    is_weighted: bool = True
    other: str = ""

    def __str__(self) -> str:
        if self == NO_PROBLEM:
            return "a call"
        if self.pattern is None:
            return f"A @ B, {self.dtype}"
        name = "A @ X" if self.pattern == SPMM_PATTERNS["sum"] else repr(self.pattern)
        if not self.is_weighted:
            name += ", unweighted"
        return f"{name}, width {self.width}, {self.dtype}"


NO_PROBLEM = Problem(None, 0, "")


class Outcome(NamedTuple):
    """This says how a search ended. Without a `source`, the built-in kernel stays."""

    reason: str
    source: str = ""  # whole: it includes no header of ours, so later releases compile it
    transcript: tuple[dict[str, str], ...] = ()


Outcomes = dict[tuple[str, Problem], Outcome]  # by hardware and problem
