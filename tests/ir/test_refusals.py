"""What cannot be traced or run raises an error that names the cause."""

import math

import numpy as np
import pytest
import scipy.special
from support import features, small_matrix

import fusedmm as fm

A, Y = small_matrix(), features(13, 4)


def assigns(y):
    y[0] = 1


def adds_in_place(y):
    y += 1
    return y


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda y: y if y[0] > 0 else -y, TypeError, "with if.*np.where"),
        (lambda y: max(y[0], y[1]), TypeError, "np.maximum"),
        (lambda y: math.exp(y[0]), TypeError, "math module.*np.exp"),
        (lambda y: np.array([y[0], y[1]]), TypeError, "np.stack"),
        (lambda y: scipy.special.softmax(y), TypeError, "cannot be traced"),
        (lambda y: np.einsum("i,i", y, y), TypeError, "uses einsum.*use @"),
        (lambda y: np.arctan(y), TypeError, "uses arctan"),
        (lambda y: y.argmax(), TypeError, "uses argmax"),
        (lambda y: y.sum(dtype=int), TypeError, "calls sum.*axis, keepdims"),
        (lambda y: y[y > 0], TypeError, "mask"),
        (lambda y: y.astype(int), TypeError, "converts a value from float32 to int64"),
        (lambda y: y * 1j, TypeError, "complex"),
        (lambda y: (y, y), TypeError, "a tuple"),
        (lambda y: None, TypeError, "returns None"),
        (assigns, TypeError, "assigns"),
        (adds_in_place, TypeError, "x = x \\+ y"),
        (lambda y: y + y[:3], ValueError, r"add to shapes \(4,\) and \(3,\)"),
        (lambda y: y @ np.ones((3, 2)), ValueError, r"\(4,\) @ \(3, 2\)"),
        (lambda y: y.reshape(3, -1), ValueError, "reshapes"),
        (lambda y: y.sum(axis=1), ValueError, "axis 1"),
        (lambda y: y[4], IndexError, "index 4"),
        (lambda y: sum(y[k % 4] for k in range(3000)), ValueError, "at most 2000"),
        (3, TypeError, "fn is of type int"),
    ],
)
def test_a_function_that_cannot_be_traced(fn, error, message):
    with pytest.raises(error, match=message):
        fm.aggregate(A, fn, fm.cols(Y))


@pytest.mark.parametrize(
    ("operand", "options", "error", "message"),
    [
        (fm.rows(Y), {}, ValueError, r"operand 0, in rows\(\), has shape \(13, 4\).*\(10, ...\)"),
        (fm.edges(2.0), {}, ValueError, "stored entry"),
        (fm.cols(Y * 1j), {}, TypeError, "operand 0 has dtype complex64"),
        (fm.cols(A.T), {}, TypeError, "operand 0 is sparse"),
        (fm.cols(np.full(13, 2**63, np.uint64)), {}, ValueError, r"under 2\*\*63"),
        (fm.cols(Y), {"reduce": "median"}, ValueError, "'median'.*'softmax'"),
        (fm.cols(Y), {"reduce": "softmax"}, TypeError, r"\(score, value\)"),
        (fm.cols(Y), {"schedule": 32}, TypeError, "Schedule"),
        (fm.cols(Y), {"out": Y[:10]}, ValueError, "overlaps operand 0"),
        (fm.cols(Y), {"out": np.empty((10, 4))}, TypeError, "dtype float64"),
        (fm.cols(Y), {"workers": 0}, ValueError, "workers"),
    ],
)
def test_wrong_arguments(operand, options, error, message):
    with pytest.raises(error, match=message):
        fm.aggregate(A, np.abs, operand, **options)


def test_a_score_must_lead_its_value():
    with pytest.raises(ValueError, match="leading part"):
        fm.aggregate(A, lambda y: (y[:2], y), fm.cols(Y), reduce="softmax")


@pytest.mark.parametrize(("size", "error"), [(-1, ValueError), (2.0, TypeError), (True, TypeError)])
@pytest.mark.parametrize("name", ["feature_tile", "column_block"])
def test_a_wrong_schedule(name, size, error):
    with pytest.raises(error, match=name):
        fm.Schedule(**{name: size})


def test_a_value_kept_from_another_call():
    kept = []
    fm.generated_source(A, lambda y: kept.append(y) or y, fm.cols(Y))
    with pytest.raises(TypeError, match="another call"):
        fm.aggregate(A, lambda y: y + kept[0], fm.cols(Y))


@pytest.mark.parametrize("kind", [13, -14, 2**40])
def test_an_integer_operand_out_of_range(compiled_or_not, kind):
    kinds = np.zeros(A.nnz, np.int64)
    kinds[9] = kind
    with pytest.raises(ValueError, match=f"indexes by {kind} on edge 9"):
        fm.aggregate(A, lambda table, k: table[k], Y, fm.edges(kinds))


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [("indices", 13, "out of range"), ("indices", -1, "out of range"), ("indptr", 60, "falls")],
)
def test_broken_structure(compiled_or_not, part, value, message):
    broken = A.copy()
    getattr(broken, part)[3] = value
    with pytest.raises(ValueError, match=message):
        fm.aggregate(broken, np.abs, fm.cols(Y))


@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_an_np_matrix_is_refused_only_where_its_operators_differ():
    W = features(4, 4)
    M = np.matrix(W)
    for fn in (lambda y, _: y * M, lambda y, _: M * y, lambda y, N: y * N.T, lambda y, N: y @ N**2):
        with pytest.raises(TypeError, match=r"\* or \*\* on an np\.matrix"):
            fm.aggregate(A, fn, fm.cols(Y), M)
    found, wanted = (fm.aggregate(A, lambda y, N: y @ (2 * N), fm.cols(Y), N) for N in (M, W))
    np.testing.assert_array_equal(found, wanted)
