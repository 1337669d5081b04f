import enum

from .._types import Array

class Flag(enum.IntFlag):
    MARKED = 1
    SPANS_LINES = 2
    STAYS_OPEN = 4

def split(
    text: bytearray, delimiter: int, marks: bytes, first_line: int
) -> tuple[Array, Array, Array, Array]: ...
def numbers(text: bytearray, bounds: Array, point: int) -> Array: ...

class Numbering:
    count: int
    def names(self) -> list[str]: ...
    def number(self, text: bytearray, bounds: Array) -> Array: ...
