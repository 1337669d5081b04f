"""What became of one call, in words that say what the user wrote and what to change."""

import dataclasses
import inspect
import linecache
from types import FrameType
from typing import NamedTuple

from fusedmm._ir.unsupported import Unsupported

Outcome = tuple[bool | None, str]
PREBUILT: Outcome = True, "prebuilt kernels"

_LONGEST_LINE = 72
_OPERATORS = {
    "getitem": "indexing",
    "setitem": "an assignment",
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "matmul": "@",
    "bool": "a condition",
}
NO_RULE = Unsupported(
    "there is no fused rule for it",
    advice="apply it to the vertices' features beforehand, or use the functions in the manual",
)


class Need(NamedTuple):
    """Why a deferred tensor has to be stored: what wants its values, and what to do about that."""

    user: str
    reason: str = ""
    advice: str = ""

    @classmethod
    def of_call(cls, name: str, unsupported: Unsupported) -> "Need":
        """Describe a call that could not be deferred, of the function with this name."""
        if name.startswith("__"):
            plain = name.strip("_")
            name = _OPERATORS.get(plain) or _OPERATORS.get(plain[1:], plain)
        return cls(name, unsupported.reason, unsupported.advice)

    def described(self, line: str) -> str:
        """Return the need in words, with the line of the user's code if that is known."""
        place = f"{self.user} in `{line}`" if line else self.user
        explanation = "; ".join(filter(None, (self.reason, self.advice)))
        return f"{place}: {explanation}" if explanation else place


def shortened(line: str) -> str:
    """Return as much of a line of code as a report shows."""
    return line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 3]}..."


def _calling_line() -> str:
    """Return the line of the layer's code that is running, if its source can be read."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("fusedmm", "torch"):
            return shortened(linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip())
        frame = frame.f_back
    return ""


@dataclasses.dataclass
class Tally:
    """The counts of one call. A width is a number of values for each edge."""

    refusal: str = ""  # why the layer cannot be fused at all
    skipped: str = ""  # why a step ran unfused from the start
    fused_width: int = 0
    is_compiled: bool = False
    uses_blas: bool = False
    stored_width: int = 0
    stored_for: str = ""

    def add_fused(self, width: int, is_compiled: bool, uses_blas: bool = False) -> None:
        """Note that a kernel has reduced messages of this width."""
        self.fused_width = max(self.fused_width, width)
        self.is_compiled |= is_compiled
        self.uses_blas |= uses_blas

    def kernels(self) -> str:
        """Return what kind of kernels ran."""
        if self.uses_blas:
            return "compiled kernels, with the edges' values stored for BLAS's wide products"
        return "a compiled kernel" if self.is_compiled else PREBUILT[1]

    def add_stored(self, width: int, need: Need) -> None:
        """Note that values of this width have been stored for each edge."""
        if width > self.stored_width:
            self.stored_width = width
            self.stored_for = need.described(_calling_line() if need.reason else "")

    def outcome(self) -> Outcome:
        """Return whether the call was fused, and by what or why not."""
        if self.refusal:
            return False, self.refusal
        if self.fused_width > self.stored_width:
            return True, self.kernels()
        if self.stored_width:
            return False, f"stores its edges' values for {self.stored_for}"
        return False, self.skipped or "passes no messages between vertices"
