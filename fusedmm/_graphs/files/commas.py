"""Numbers with commas, which mark decimals in some files and thousands in others."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from fusedmm._core.aliases import Array

from .options import setting


class Commas:
    """Tracks what one file's commas mean. One that can only be a decimal comma settles it."""

    def __init__(self, decimal: str | None) -> None:
        self.decimal, self.has_decimal_comma = decimal, False
        self.unclear: dict[int, str] = {}  # by line

    def numbers(self, fields: Sequence[str] | Array, line_of: Callable[[int], int]) -> Array:
        """Parse the fields as numbers, with NaN for each that is not one."""
        words = pd.Series(fields, dtype=object).fillna("").astype(str).str.strip()
        has_comma = words.str.contains(",", regex=False).to_numpy()
        if self.decimal is None and has_comma.any():
            if words[has_comma].str.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?").all():
                place = int(has_comma.argmax())
                self.unclear[line_of(place)] = words[place]
                if words[has_comma].str.contains(r"[.,].*[.,]").any():
                    self.check()
            else:
                self.has_decimal_comma = True
        if self.decimal == ",":
            words = words.str.replace(r"(?<=\d)\.(?=\d{3}(?:[.,]|$))", "", regex=True)  # thousands
        words = words.str.replace(",", "" if self.decimal == "." else ".", regex=False)
        numbers: Array = pd.to_numeric(words, errors="coerce").to_numpy(np.float64)
        return numbers

    def check(self) -> None:
        """Raise `ValueError` if the commas so far could mark either decimals or thousands."""
        if self.unclear and not self.has_decimal_comma:
            line, weight = min(self.unclear.items())
            raise ValueError(
                f"line {line} has the weight {weight!r}, whose comma could mark decimals or "
                f"thousands; {setting('decimal')} to ',' or '.'"
            )
