"""The kernels that take the direct CSR loop, and panels that are found without a plan."""

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from support import (
    assert_close,
    assert_same_bits,
    awkward_matrix,
    expected,
    features,
    matrix,
    operands,
    run,
    whole_numbers,
)

import fusedmm as fm

pytestmark = pytest.mark.usefixtures("isa")
each_real = pytest.mark.parametrize("dtype", [np.float32, np.float64])
each_direct_kernel = pytest.mark.parametrize("kernel", ["spmm", "sigmoid", "student_t"])


def off_a_line(X, offset):
    room = np.empty(X.nbytes + 128, np.uint8)
    moved = np.ndarray(X.shape, X.dtype, room, -room.ctypes.data % 64 + offset)
    moved[...] = X
    return moved


def mesh(dtype):
    """Nodes of 1 to 7 unknowns, some of them with no neighbours."""
    nodes = matrix([15, 0, 22, 30] * 90, 900)
    A = nodes[np.repeat(np.arange(360), np.arange(360) % 7 + 1)]
    A.data = features(A.nnz, dtype=dtype)
    return A


@each_real
@each_direct_kernel
@pytest.mark.parametrize("columns", [211, 20_000], ids=["cached", "prefetched"])
def test_every_count_of_vectors_at_any_alignment(kernel, dtype, columns):
    A = matrix([0, 0, 1, 3, 0, 70, 2, 300, 5, 1, 1, 0, 9] * 3, columns, dtype)
    for width in (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256):
        X, Y = operands(A, width, dtype)
        aligned = run(kernel, A, off_a_line(X, 0), off_a_line(Y, 0))
        assert_close(aligned, expected(kernel, A, X, Y), width)
        for offset in (8, 16, 48):
            moved = run(kernel, A, off_a_line(X, offset), off_a_line(Y, offset))
            assert_same_bits(moved, aligned)


ROW_LENGTHS = {
    "regular": [7] * 900 + [6, 0, 7],
    "irregular": [*range(35), 0, 0, 300] * 20,
    "short": [0, 1, 2, 3, 9] * 900,
    "split": [12, 40_000, 0, 15],
}


@each_real
@pytest.mark.parametrize("lengths", ROW_LENGTHS)
@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_each_way_to_end_a_row_of_one_vector(lengths, index, dtype):
    A = whole_numbers(ROW_LENGTHS[lengths], 500, 0, dtype=dtype)
    A.indptr, A.indices = A.indptr.astype(index), A.indices.astype(index)
    for width in (*range(1, 10), 15, 16):
        X = np.round(4 * features(500, width, dtype=dtype))
        for options in ({}, {"weighted": False}, {"reduce": "mean"}):
            assert_close(fm.spmm(A, X, **options), reference.spmm(A, X, **options), width)


@pytest.mark.parametrize("lengths", ROW_LENGTHS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_an_infinity_stays_out_of_the_row_before(lengths, dtype):
    A = matrix(ROW_LENGTHS[lengths], 500, dtype)
    A.data[::97] = np.inf
    for width in (1, 2, 3, 5, 12):
        X = features(500, width, dtype=dtype)
        X[7] = np.nan
        np.testing.assert_array_equal(np.isfinite(fm.spmm(A, X)), np.isfinite(A @ X))


@pytest.mark.parametrize("lengths", ["regular", "irregular"])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize("width", [1, 3, 8])
@pytest.mark.parametrize("bad", [-1, 500, 2**30])
def test_a_broken_matrix_is_refused_at_narrow_widths(lengths, dtype, width, bad):
    whole, X = matrix(ROW_LENGTHS[lengths], 500, dtype), features(500, width, dtype=dtype)
    for part, place in (("indices", 1001), ("indices", -1), ("indptr", 300)):
        A = sp.csr_array(whole, copy=True)
        getattr(A, part)[place] = bad
        with pytest.raises(ValueError, match=r"out of range|falls"):
            fm.spmm(A, X)


@each_direct_kernel
@pytest.mark.parametrize("edges", range(1, 20))
def test_a_last_group_that_spans_rows(kernel, edges):
    A = matrix([1] * edges, 9)
    X, Y = operands(A, 16)
    assert_close(run(kernel, A, X, Y), expected(kernel, A, X, Y))


@each_direct_kernel
def test_rows_in_reverse_and_wide_indices(kernel):
    A = awkward_matrix()
    A.indptr, A.indices = A.indptr.astype(np.int64), A.indices.astype(np.int64)
    X, Y = (each[::-1] for each in operands(A, 16))
    assert_close(run(kernel, A, X, Y), expected(kernel, A, X, Y))


@each_real
@pytest.mark.parametrize("width", [3, 32, 100])
def test_panels_without_a_plan(dtype, width):
    A = mesh(dtype)
    X = features(900, width, dtype=dtype)
    assert_close(fm.spmm(A, X), reference.spmm(A, X))
    A.indices[A.indptr[5:-1:9] + 7] = 0  # rows that repeat at both ends, and differ between
    assert_close(fm.spmm(A, X), reference.spmm(A, X))


@each_direct_kernel
@pytest.mark.parametrize("build", [mesh, lambda dtype: matrix([3, 0, 9] * 500, 900, dtype)])
@pytest.mark.parametrize(
    ("dtype", "change"),
    [(np.int32, 900), (np.int32, -(2**31)), (np.int32, -40), (np.int64, 2**32), (np.int64, -40)],
)
def test_a_broken_matrix_is_refused(kernel, build, dtype, change):
    whole = build(np.float32)
    X, Y = operands(whole, 16)
    for place in (3, 700, 1399):
        A = sp.csr_array(whole, copy=True)
        A.indptr = A.indptr.astype(dtype)
        A.indptr[place] += change
        with pytest.raises(ValueError, match="indptr falls"):
            run(kernel, A, X, Y)
        A.indptr, A.indices = whole.indptr, A.indices.astype(dtype)
        A.indices[place] = change
        with pytest.raises(ValueError, match=f"column index {change}"):
            run(kernel, A, X, Y)
