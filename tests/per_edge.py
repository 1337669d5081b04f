"""The reference for an edge function is the function itself, called on each edge in float64."""

import runpy
from pathlib import Path

import numpy as np
import reference
from support import assert_close

import fusedmm as fm

_EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "edge_functions.py"))
gallery, Entry = _EXAMPLE["gallery"], _EXAMPLE["Entry"]
_SIDES = [mark(None).side for mark in (fm.rows, fm.cols, fm.edges)]


def is_marked(operand):
    return isinstance(operand, type(fm.rows(None)))


def unmarked(operand):
    return operand.given if is_marked(operand) else operand


def marked_like(operand, given):
    return type(operand)(operand.side, given) if is_marked(operand) else given


def _widened(given, real):
    is_floating = isinstance(given, np.ndarray) and given.dtype.kind not in "biu"
    return reference.exact(given).astype(real) if is_floating else given


def expected(A, fn, *operands, reduce="sum", real=np.float64):
    rows, columns, _ = reference.edges(A)
    places = dict(zip(_SIDES, (rows, columns, np.arange(len(rows))), strict=True))
    parts = [
        _widened(np.asarray(operand.given)[places[operand.side]], real)
        if is_marked(operand)
        else [_widened(operand, real)] * len(rows)
        for operand in operands
    ]
    with np.errstate(all="ignore"):
        results = [fn(*(part[edge] for part in parts)) for edge in range(len(rows))]
        if reduce == "softmax":
            scores, values = (reference.exact(part) for part in zip(*results, strict=True))
            return reference.aggregate(A, values, "sum", values=reference.edge_softmax(A, scores))
        messages = reference.exact(results)
        return messages if reduce is None else reference.aggregate(A, messages, reduce, False)


def check(A, fn, *operands, reduce="sum", terms=0, **options):
    found = Entry(fn, operands, reduce)(A, **options)
    assert_close(found, expected(A, fn, *operands, reduce=reduce), terms=terms)
    return found
