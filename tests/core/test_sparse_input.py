"""The rules for sparse input, edges and edge values."""

import copy
import tracemalloc

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from support import (
    assert_close,
    awkward_matrix,
    each_kernel,
    each_kernel_with_out,
    expected,
    features,
    matrix,
    operands,
    run,
    small_matrix,
)

import fusedmm as fm

FORMATS = ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"]


def shuffled_coo(A):
    rows, columns, _ = reference.edges(A)
    order = np.random.default_rng(0).permutation(A.nnz)
    return sp.coo_array((A.data[order], (rows[order], columns[order])), A.shape)


def messy(layout):
    """Unsorted, with duplicates and explicit zeros."""
    A = small_matrix()
    return {"csr": A, "csc": A.T, "coo": shuffled_coo(A)}[layout]


def arrays_of(A):
    return [A.data, A.row, A.col] if A.format == "coo" else [A.data, A.indices, A.indptr]


each_messy_layout = pytest.mark.parametrize("layout", ["csr", "csc", "coo"])


def test_a_row_gathers_from_its_columns():
    A = sp.csr_array([[0.0, 2.0, 0.0], [0.0, 0.0, 0.0]])
    np.testing.assert_array_equal(fm.spmm(A, [1.0, 10.0, 100.0]), [20, 0])


@each_kernel
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", FORMATS)
def test_every_format(kernel, layout, kind):
    A = getattr(sp, f"{layout}_{kind}")(small_matrix())
    X, Y = operands(A, 5)
    result = run(kernel, A, X, Y)
    assert type(result) is np.ndarray
    assert_close(result, expected(kernel, A, X, Y))


@each_kernel
@each_messy_layout
def test_read_only_unsorted_input_keeps_its_order_and_is_unchanged(kernel, layout):
    A = messy(layout)
    before = copy.deepcopy(A)
    X, Y = operands(A, 5)
    for array in (*arrays_of(A), X, Y):
        array.flags.writeable = False
    for given in (A, fm.plan(A)):
        assert_close(run(kernel, given, X, Y), expected(kernel, before, X, Y))
    np.testing.assert_equal(arrays_of(A), arrays_of(before))


@each_messy_layout
def test_the_scipy_path_does_not_sort_the_callers_matrix(layout):
    A = messy(layout)
    A.data = (A.data * 9).astype(np.int64)
    before = copy.deepcopy(A)
    X = np.arange(A.shape[1])
    np.testing.assert_array_equal(fm.spmm(A, X), reference.spmm(A, X))
    np.testing.assert_equal(arrays_of(A), arrays_of(before))


@each_messy_layout
def test_values_follow_the_order_of_data(layout):
    A = messy(layout)
    X, Y = operands(A, 5)
    values = features(A.nnz)
    for given in (A, fm.plan(A)):
        assert_close(fm.spmm(given, Y, values=values), reference.spmm(A, Y, values=values))
        assert_close(
            fm.fusedmm(given, X, Y, "fr", values=values[::-1]),
            reference.fusedmm(A, X, Y, "fr", values=values[::-1]),
        )


def test_the_order_is_that_at_the_call():
    A = small_matrix()
    X, Y = operands(A, 5)
    fm.edge_dot(A, X, Y)
    A.sum_duplicates()
    assert_close(fm.edge_dot(A, X, Y), reference.edge_dot(A, X, Y))


def test_unweighted_ignores_the_stored_values():
    A = small_matrix(np.complex128)
    A.data[:] = np.nan
    X, Y = operands(A, 5)
    ones = small_matrix()
    ones.data[:] = 1
    assert_close(fm.spmm(A, Y, weighted=False), reference.spmm(ones, Y))
    assert_close(fm.sddmm(A, X, Y, weighted=False).data, reference.edge_dot(ones, X, Y))
    assert_close(fm.fusedmm(A, X, Y, "fr", weighted=False), reference.fusedmm(ones, X, Y, "fr"))


@pytest.mark.parametrize("layout", FORMATS)
def test_sddmm_returns_the_same_entries_in_new_memory(layout):
    A = messy(layout) if layout in ("csr", "csc", "coo") else small_matrix().asformat(layout)
    S = fm.sddmm(A, *operands(A, 3))
    assert type(S) is {"csc": sp.csc_array, "coo": sp.coo_array}.get(layout, sp.csr_array)
    assert S.shape == A.shape
    np.testing.assert_equal(reference.edges(S)[:2], reference.edges(A)[:2])
    if S.format == A.format:
        assert not any(np.shares_memory(a, s) for a in arrays_of(A) for s in arrays_of(S))


@pytest.mark.parametrize("convert", [sp.csr_array, sp.csr_matrix, fm.plan])
@pytest.mark.parametrize("width", [0, 40])
def test_sddmm_gives_a_working_sparse_array(convert, width):
    A = awkward_matrix()
    X, Y = operands(A, width)
    given = convert(A)
    given.users_own = A.data
    S = fm.sddmm(given, X, Y)
    assert type(S) is sp.csr_array
    assert not hasattr(S, "users_own")
    np.testing.assert_equal([S.indices, S.indptr], [A.indices, A.indptr])
    S.check_format(full_check=True)
    S.sum_duplicates()
    assert_close(S.toarray(), reference.exact(A.toarray()) * (reference.exact(X) @ Y.T))


@each_kernel
def test_memory_mapped_input(kernel, tmp_path):
    def mapped(name, array):
        np.save(tmp_path / name, array)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r")

    A = small_matrix()
    X, Y = operands(A, 5)
    wanted = expected(kernel, A, X, Y)
    for name in ("data", "indices", "indptr"):
        setattr(A, name, mapped(name, getattr(A, name)))
    assert_close(run(kernel, A, mapped("X", X), mapped("Y", Y)), wanted)


@each_kernel
@pytest.mark.parametrize(
    "disguise",
    [
        lambda array: np.repeat(array, 2)[::2],
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1),
        lambda array: array.astype(np.uint16) if array.dtype.kind == "i" else array,
    ],
    ids=["strided", "byte-swapped", "unaligned", "uint16"],
)
def test_arrays_assigned_to_the_matrix(kernel, disguise):
    A = small_matrix()
    X, Y = operands(A, 5)
    wanted = expected(kernel, A, X, Y)
    A.data, A.indices, A.indptr = map(disguise, arrays_of(A))
    assert_close(run(kernel, A, X, Y), wanted)
    assert_close(run(kernel, fm.plan(A), X, Y), wanted)


@each_kernel
def test_spare_room_after_the_last_entry_is_ignored(kernel):
    A = small_matrix()
    X, Y = operands(A, 5)
    wanted = expected(kernel, A, X, Y)
    A.indices, A.data = np.append(A.indices, np.int64(-7)), np.append(A.data, np.float32("nan"))
    assert_close(run(kernel, A, X, Y), wanted)


@each_kernel
@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("shape", [(0, 0), (0, 4), (3, 0), (3, 4)], ids=str)
def test_matrices_without_entries(kernel, layout, shape):
    A = sp.csr_array(shape, dtype=np.float32).asformat(layout)
    X, Y = operands(A, 5)
    for given in (A, fm.plan(A)):
        assert_close(run(kernel, given, X, Y), expected(kernel, A, X, Y))


@each_kernel
def test_width_zero(kernel):
    A = small_matrix()
    X, Y = operands(A, 0)
    assert_close(run(kernel, A, X, Y), expected(kernel, A, X, Y))


def test_zero_heads():
    A = small_matrix()
    assert fm.edge_dot(A, np.ones((10, 0, 3)), np.ones((13, 0, 3))).shape == (A.nnz, 0)
    assert fm.spmm(A, np.ones((13, 0, 3)), values=np.ones((A.nnz, 0))).shape == (10, 0, 3)


def broken_matrices():
    def spoiled(layout, name, change):
        A = sp.csr_array(np.arange(1.0, 13).reshape(3, 4)).asformat(layout)
        setattr(A, name, change(getattr(A, name).copy()))
        return A

    def put(place, value):
        def change(array):
            array[place] = value
            return array

        return change

    for layout in ("csr", "csc"):
        yield spoiled(layout, "indices", put(5, 4)), "index 4, which is out of range"
        yield spoiled(layout, "indices", put(0, -1)), "index -1, which is out of range"
        yield spoiled(layout, "indices", lambda a: a + np.int64([2**32])), "out of range"
        yield spoiled(layout, "indptr", put(2, 1)), "indptr falls from"
        yield spoiled(layout, "indptr", put(0, 1)), "indptr starts at 1"
        yield spoiled(layout, "indptr", put(-1, 13)), "indptr ends at 13"
        yield spoiled(layout, "indptr", lambda a: a[:-1]), r"indptr has \d entries"
        yield spoiled(layout, "data", lambda a: a[:-1]), "11 values"
        yield spoiled(layout, "data", lambda a: a[:, None]), "A.data has shape"
    yield spoiled("coo", "row", put(3, 3)), "row index 3"
    yield spoiled("coo", "row", put(3, -2)), "row index -2"
    yield spoiled("coo", "col", put(3, 4)), "column index 4"
    yield spoiled("coo", "data", lambda a: a[:-1]), "expected the same number"
    yield spoiled("bsr", "indptr", put(1, 10**6)), "indptr falls from"
    yield spoiled("bsr", "indices", put(0, 2**30)), "out of range"
    yield spoiled("lil", "rows", put(0, [0, 1, 2, 9])), "column index 9"
    yield spoiled("lil", "rows", put(0, [0, 1, 2, 2**70])), "column index 1180"
    yield spoiled("lil", "data", put(0, [1.0] * 99)), "differ in length"
    yield spoiled("dia", "offsets", lambda a: a[:-1]), "offsets"
    claims_entries = sp.csr_array((3, 0))
    claims_entries.indptr, claims_entries.indices = np.array([0, 1, 1, 2]), np.zeros(2, int)
    claims_entries.data = np.ones(2)
    yield claims_entries, "column index 0, which is out of range"
    no_entries = sp.csr_array((3, 4))
    no_entries.indptr = np.array([0, 5, 0, 0])
    yield no_entries, "indptr falls from 5 to 0"


@pytest.mark.parametrize(("A", "cause"), list(broken_matrices()))
def test_broken_structure_is_refused_by_cause(A, cause):
    for width in (0, 3):
        for kernel in ("spmm", "edge_dot", "sddmm", "sigmoid"):
            with pytest.raises(ValueError, match=cause):
                run(kernel, A, *operands(A, width))
    with pytest.raises(ValueError, match=cause):
        fm.spmm(A, np.ones(A.shape[1], complex))
    with pytest.raises(ValueError, match=cause):
        fm.plan(A)


@each_kernel_with_out
def test_csr_is_not_copied_and_nothing_is_stored_per_edge(kernel):
    A = matrix([400] * 1000 + [400_000], 500)
    X, Y = operands(A, 64)
    out = run(kernel, A, X, Y)
    tracemalloc.start()
    run(kernel, A, X, Y, out=out, workers=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < A.nnz / 2
