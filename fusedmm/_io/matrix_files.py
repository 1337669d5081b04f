"""Matrix Market, SciPy's .npz and MATLAB's .mat, through SciPy's readers."""

import codecs
import contextlib
import re
import types
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

from .matrices import Matrix, check_size
from .options import Account, Options, setting
from .sources import Content, chosen_member, spooled
from .text import pieces

_COMMENTS = re.compile(rb"(?:\s*%.*)*")
_COMMENT = re.compile(rb"^[ \t]*%.*", re.MULTILINE)
_FORTRAN_EXPONENT = re.compile(rb"(?<=[\d.])(?:[dD]|(?=[-+]\d))")
# SciPy reads a number up to the first character that is not its own, and says nothing.
_REAL = rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?|nan)"
_NO_REAL = re.compile(rb"(?<!\S)(?!%s(?!\S))\S+" % _REAL, re.IGNORECASE)
_NO_INTEGER = re.compile(rb"(?<!\S)(?![-+]?\d+(?:\.0*(?:e[-+]?0+)?)?(?!\S))\S+")
_KINDS = bytes.maketrans(b"+E\t\n", b"-e  ")
_FIELDS = {"pattern": 0, "complex": 2}
# SciPy's readers have this argument since 1.15, and warn without it since 1.18.
_AS_ARRAYS: dict[str, Any] = (
    {"spmatrix": False} if np.lib.NumpyVersion(scipy.__version__) >= "1.15.0" else {}
)


@contextlib.contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        TypeError,
        KeyError,
        IndexError,
        OverflowError,
        EOFError,
        OSError,
        NotImplementedError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        scipy.io.matlab.MatReadError,
    ) as error:
        raise ValueError(f"cannot be read as a sparse matrix: {error}") from error


def read_npz(content: Content, options: Options, account: Account) -> Matrix:
    if not content.head.startswith(b"PK"):
        raise ValueError("cannot be read as a sparse matrix: it is no .npz file")
    with _as_unreadable():
        return Matrix(scipy.sparse.load_npz(content.rewound()), 0)


def read_mat(content: Content, options: Options, account: Account) -> Matrix:
    """Read the matrix of a MATLAB file, preferring SuiteSparse's and then a square, sparse one."""
    with _as_unreadable():
        file = content.rewound()
        variables = scipy.io.loadmat(file, simplify_cells=True, **_AS_ARRAYS)  # type: ignore[arg-type]
        matrices = dict(_matrices_in(variables, ""))
    sparse = [name for name, M in matrices.items() if scipy.sparse.issparse(M)]
    square = [name for name, M in matrices.items() if M.shape[0] == M.shape[1]]
    choices = (
        ["Problem.A"] if "Problem.A" in matrices else [],
        [n for n in sparse if n in square],
        square,
        sparse,
    )
    name = chosen_member(
        list(matrices), next(filter(None, choices), list(matrices)), options.member
    )
    if name not in sparse + square and not options.bipartite:
        raise ValueError(
            f"its array {name!r} has shape {matrices[name].shape}, so it could list edges; "
            f"{setting('bipartite')} if it is a matrix"
        )
    account.note(f"variable {name!r}")
    return Matrix(matrices[name], 1)


def _matrices_in(variables: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in variables.items():
        if isinstance(value, dict):
            yield from _matrices_in(value, f"{prefix}{name}.")
        elif getattr(value, "ndim", 0) == 2 and value.dtype.kind in "biufc":
            yield prefix + name, value


def read_matrix_market(content: Content, options: Options, account: Account) -> Matrix:
    """Read a Matrix Market file.

    The text is checked on its way to a temporary file, since SciPy's reader trusts what it gets.
    """
    text = _MatrixMarket(content)
    with spooled(text.checked()) as file:
        # SciPy's reader seeks as it is destroyed, and aborts the process if that fails.
        unseekable: Any = types.SimpleNamespace(read=file.read)
        with _as_unreadable():
            try:
                rows, columns, entries, form, field, symmetry = scipy.io.mminfo(unseekable)
            except (ValueError, OverflowError) as error:
                raise ValueError(text.placed(error, text.size_line)) from None
        entries = rows * columns if form == "array" else entries
        stored = entries if form != "array" or symmetry == "general" else (entries - rows) // 2
        header = f"its header, on line {text.size_line}, claims"
        if stored > text.lines:
            raise ValueError(f"{header} {stored:,} entries, but it has only {text.lines:,} lines")
        if symmetry != "general" and rows != columns:
            raise ValueError(f"{header} a {symmetry} matrix of {rows} x {columns}")
        try:
            check_size(max(rows, columns), entries)
        except ValueError as error:
            raise ValueError(f"on line {text.size_line}, {error}") from None
        if form == "array" and entries == 0:  # SciPy's reader would divide by zero
            return Matrix(np.empty((rows, columns)), 1)
        width = (0 if form == "array" else 2) + _FIELDS.get(field, 1)
        if text.first_width > width:
            guess = (
                f"line {text.size_line + 1} has more than the {width} fields of a {field} matrix"
            )
            account.doubts.append(f"{guess}, which were left out; mend its banner to read them")
        file.seek(0)
        with _as_unreadable():
            try:
                return Matrix(scipy.io.mmread(unseekable, **_AS_ARRAYS), 1)
            except (ValueError, OverflowError) as error:
                raise ValueError(text.placed(error, text.lines)) from None


class _MatrixMarket:
    def __init__(self, content: Content) -> None:
        self.content = content
        self.lines = self.size_line = self.first_width = 0
        self.blank_lines = 0  # above the banner

    def placed(self, error: Exception, line: int) -> str:
        """Return SciPy's error with the line's number in the user's file, or else with `line`."""
        match = re.match(r"Line (\d+): ", str(error))
        line = int(match[1]) + self.blank_lines if match else line
        return f"Line {line}: {str(error)[match.end() if match else 0 :]}"

    def checked(self) -> Iterator[bytes]:
        """Yield the file's bytes in the form that SciPy reads, refusing a malformed number."""
        has_integers = False
        for piece in pieces(self.content, "latin-1"):  # comments may be in any encoding
            lines, head = piece.text.encode("utf-8" if self.content.is_utf8 else "latin-1"), b""
            self.lines = piece.line + lines.count(b"\n") - 1
            if piece.line == 1:
                whole, lines = lines, lines.removeprefix(codecs.BOM_UTF8).lstrip()
                self.blank_lines = whole.count(b"\n") - lines.count(b"\n")
                if not lines.startswith(b"%"):
                    raise ValueError(
                        f"line {self.blank_lines + 1} is no banner; "
                        f"expected %%MatrixMarket, or {setting('format')}"
                    )
                has_integers = b"integer" in lines[: lines.find(b"\n")].lower()
                comments = _COMMENTS.match(lines)
                head = lines[: comments.end() if comments else 0]
                lines = lines[len(head) :]
                body = lines.lstrip()
                self.size_line = self.lines - body.count(b"\n") + 1
                self.first_width = len(
                    body.partition(b"\n")[2].lstrip().partition(b"\n")[0].split()
                )
            yield head + self._numbers(
                _COMMENT.sub(b"", lines) if b"%" in lines else lines, has_integers
            )

    def _numbers(self, lines: bytes, has_integers: bool) -> bytes:
        if _are_plain(lines, has_integers):
            return lines
        lines = _FORTRAN_EXPONENT.sub(b"e", lines)
        if wrong := (_NO_INTEGER if has_integers else _NO_REAL).search(lines):
            line, field = (
                self.lines - lines.count(b"\n", wrong.start()) + 1,
                wrong[0].decode("latin-1"),
            )
            expected = "integers" if has_integers else "numbers with decimal points"
            raise ValueError(
                f"line {line} has {field!r:.60}; expected {expected}, and spaces between"
            )
        return lines


def _are_plain(lines: bytes, has_integers: bool) -> bool:
    """Return whether SciPy reads every field to its end, many times as fast as the patterns can."""
    marks = lines.translate(_KINDS, b"0123456789")
    if marks.translate(None, b" -" if has_integers else b" -.e"):
        return False
    kinds, letters = np.frombuffer(marks, np.uint8), np.frombuffer(lines, np.uint8)
    if ((kinds[:-1] >= ord(".")) & (kinds[1:] == ord("."))).any():  # a point after a point or an e
        return False
    if b"-" not in marks and b"e" not in marks:
        return True
    before, after = letters[:-1], letters[1:]
    is_exponent, is_sign = (before | 32) == ord("e"), (after == ord("-")) | (after == ord("+"))
    is_cut_short = (is_exponent | (before == ord("-")) | (before == ord("+"))) & (after <= ord(" "))
    return not (is_cut_short | (is_sign & (before > ord(" ")) & ~is_exponent)).any()
