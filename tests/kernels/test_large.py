"""Offsets past 2**31 elements. These need about 16 GB: pytest -m slow."""

import numpy as np
import pytest
import scipy.sparse as sp
from support import assert_same_bits, each_kernel, features, matrix, run

import fusedmm as fm
from fusedmm._backends.cpu.spgemm import product
from fusedmm._core import system

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("isa")]


@each_kernel
@pytest.mark.parametrize(("columns", "width"), [(2**24 + 9, 128), (2**32 + 9, 1)])
def test_neighbours_far_into_the_features(kernel, columns, width):
    near = matrix([3, 0, 9], 6)
    far = sp.csr_array(
        (near.data, near.indices + np.int64([columns - 6]), near.indptr), (3, columns)
    )
    if columns < 2**31:
        far.indices = far.indices.astype(np.int32)
    X, Y = features(3, width, dtype=np.float16), np.zeros((columns, width), np.float16)
    Y[-6:] = features(6, width)
    assert_same_bits(run(kernel, far, X, Y), run(kernel, near, X, Y[-6:]))


@pytest.mark.parametrize("kernel", ["spmm", "student_t"])
def test_rows_far_into_the_result(kernel):
    rows = 2**24 + 9
    near = matrix([3, 0, 9], 6)
    far = sp.csr_array((near.data, near.indices, np.pad(near.indptr, (rows - 3, 0))), (rows, 6))
    X, Y = np.zeros((rows, 128), np.float16), features(6, 128, dtype=np.float16)
    X[-3:] = features(3, 128)
    assert_same_bits(run(kernel, far, X, Y)[-3:], run(kernel, near, X[-3:], Y))


def test_more_than_two_to_the_31_edges():
    edges = 2**31 + 8
    A = sp.csr_array((2, 2), dtype=np.float32)
    A.indptr, A.indices = np.array([0, edges - 2, edges]), np.zeros(edges, np.int32)
    A.data = np.zeros(edges, np.float32)
    A.indices[-1], A.data[-3:] = 1, [5, 2, 3]
    X = np.float16([[1], [10]])
    assert_same_bits(fm.spmm(A, X), np.float16([[5], [32]]))
    assert_same_bits(fm.edge_dot(A, X, X)[-3:], np.float16([1, 10, 100]))


# spgemm is the same on every instruction set, so one is enough.
@pytest.mark.parametrize("isa", [fm._kernels.instruction_set], indirect=True)
def test_a_product_of_int32_matrices_with_over_two_to_the_31_entries(tmp_path, monkeypatch):
    """The result takes 26 GB, so it goes to files."""

    def in_a_file(count, dtype):
        return np.asarray(np.memmap(tmp_path / dtype.name, dtype, "w+", shape=count))

    monkeypatch.setattr(product, "_reserve", in_a_file)
    monkeypatch.setattr(system, "memory_bytes", lambda: 2**35)
    side = 46_341
    column = sp.csr_array(np.float32(np.arange(side) % 7 + 1)[:, None])
    assert column.indices.dtype == np.int32
    C = fm.spgemm(column, column.T)
    assert (C.nnz, C.indices.dtype, C.indptr.dtype) == (side**2, np.int64, np.int64)
    for row in (0, side // 2, side - 1):
        own = slice(C.indptr[row], C.indptr[row + 1])
        np.testing.assert_array_equal(C.indices[own], np.arange(side))
        np.testing.assert_array_equal(C.data[own], column.data * column.data[row])
    for file in tmp_path.iterdir():
        file.unlink()
