"""Reads numbers, whose commas mark decimals in some files and thousands in others."""

import re
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from fusedmm._core.aliases import Array
from fusedmm._kernels.graph import fields

from .options import setting

_Result = TypeVar("_Result")
# By the mark of their decimals.
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d*)?"),
}
_PLAIN = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?", re.ASCII)


def has_both_marks(field: str) -> bool:
    return "," in field and "." in field and is_number(field)


def is_number(field: str) -> bool:
    return any(form.fullmatch(field) for form in (_PLAIN, *_GROUPED.values()))


class _Settled(Exception):
    """Holds the mark of a file's decimals, once a number has shown which it is."""


class Numbers:
    """Reads the numbers of one file."""

    def __init__(self, decimal: str | None) -> None:
        self.decimal = decimal
        self.unclear: tuple[int, str] | None = None  # the first such line and its field

    def parse(self, text: bytearray, bounds: Array, line_of: Callable[[int], int]) -> Array:
        """Return the fields' numbers, with NaN for each that is none."""
        found = fields.numbers(text, np.ascontiguousarray(bounds), ord(self.decimal or "."))
        odd = np.flatnonzero(np.isnan(found) & (bounds[:, 0] < bounds[:, 1]))
        for place, (start, end) in zip(odd.tolist(), bounds[odd].tolist(), strict=True):
            field = text[start:end].decode()
            if not is_number(field):
                continue
            if self.decimal is None and "," in field:
                is_grouped = _GROUPED["."].fullmatch(field)
                if not is_grouped or "." in field or field.count(",") > 1:
                    raise _Settled("." if is_grouped else ",")
                self.unclear = self.unclear or (line_of(place), field)
            decimal = self.decimal or "."
            if _GROUPED[decimal].fullmatch(field):
                field = field.replace("," if decimal == "." else ".", "")
            elif decimal == "." and "," in field:
                continue
            found[place] = float(field.replace(",", ".")) if _PLAIN.fullmatch(field) else np.nan
        return found


def with_numbers(read: Callable[[Numbers], _Result], decimal: str | None) -> _Result:
    """Read a file, and start again if one of its numbers settles what all its commas mean."""
    numbers = Numbers(decimal)
    try:
        result = read(numbers)
    except _Settled as settled:
        return read(Numbers(settled.args[0]))
    if numbers.unclear:
        raise ValueError(
            "line {} has the weight {!r}, whose comma could mark decimals or thousands; ".format(
                *numbers.unclear
            )
            + f"{setting('decimal')} to ',' or '.'"
        )
    return result
