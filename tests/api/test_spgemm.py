"""The sparse product against a dense one, with every accumulator forced."""

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_close,
    assert_same_bits,
    awkward_matrix,
    has_long_double,
    linux_only,
    matrix,
    needs_openmp,
    printed_by,
    whole_numbers,
)

import fusedmm as fm
from fusedmm._backends.cpu.spgemm import product as launcher
from fusedmm._core import system


@pytest.fixture(params=["dense", "hashed", "mixed"], scope="class")
def accumulator(request):
    dense_from = {"hashed": 2**62, "mixed": 20}.get(request.param, 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "dense_from", lambda columns, products: dense_from)
        yield


def stored(A):
    positions = np.zeros(A.shape, bool)
    positions[tuple(reference.edges(A)[:2])] = True
    return positions


def wanted_rows(A, B, mask=None, exclude=None, threshold=None, top_k=None, sort_indices=False):
    product = A.toarray() @ B.toarray()
    if mask is not None:
        product[~stored(mask)] = 0
    if exclude is not None:
        product[stored(exclude)] = 0
    if threshold is not None:
        product[product <= threshold] = 0
    for row in product:
        best = sorted(((j, row[j]) for j in np.flatnonzero(row)), key=lambda e: (-e[1], e[0]))
        yield sorted(best[:top_k]) if sort_indices or top_k is None else best[:top_k]


def rows_of(C):
    entries = list(zip(C.indices, C.data, strict=True))
    return [entries[a:b] for a, b in zip(C.indptr, C.indptr[1:], strict=False)]


def check(A, B, **options):
    C = fm.spgemm(A, B, **options)
    assert (type(C), C.shape) == (sp.csr_array, (A.shape[0], B.shape[1]))
    assert len(C.data) == len(C.indices) == C.nnz
    C.check_format(full_check=True)
    has_order = options.get("sort_indices") or options.get("top_k") is not None
    found = [row if has_order else sorted(row) for row in rows_of(C)]
    assert found == list(wanted_rows(A, B, **options))


lengths = st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 6, 40]), min_size=1, max_size=14)


@settings(max_examples=150)
@given(lengths, lengths, st.sampled_from([1, 5, 70, 400]), st.data())
def test_random_products(accumulator, a_lengths, b_lengths, n, data):
    seed, draw = data.draw(st.integers(0, 999)), lambda *among: data.draw(st.sampled_from(among))
    dtype = draw(np.float32, np.float64)
    A = whole_numbers(a_lengths, len(b_lengths), seed, draw(True, False), dtype)
    B = whole_numbers(b_lengths, n, seed + 1, draw(True, False), dtype)
    positions = [matrix([draw(0, 3, n)] * len(a_lengths), n, seed=seed + k) for k in (2, 3)]
    for each in (A, B, *positions):
        each.indices = each.indices.astype(draw(np.int32, np.int64))
    check(
        A.asformat(draw("csr", "csc", "coo")),
        B.asformat(draw("csr", "csc", "coo")),
        mask=draw(None, positions[0]),
        exclude=draw(None, positions[1]),
        threshold=draw(None, None, None, -2, 0, 1, 2.5),
        top_k=draw(None, None, 0, 1, 3, 70, 300, 2**62),
        sort_indices=draw(False, True),
    )


@pytest.mark.parametrize("top_k", [None, 2, 66, 300])
def test_long_rows_and_rows_that_repeat(accumulator, top_k):
    mesh = sp.kron(whole_numbers([9] * 60, 60, 0, True), np.ones((3, 3)), "csr")
    mesh.data = np.random.default_rng(0).integers(-2, 3, mesh.nnz).astype(float)
    check(mesh, mesh, top_k=top_k)
    A, B = whole_numbers([300, 2, 900], 40, 1, False), whole_numbers([200] * 40, 700, 2, True)
    check(A, B, top_k=top_k)


def structured_matrices():
    line = sp.diags([1.0] * 3, [-1, 0, 1], (40, 40))
    nodes = matrix([9, 14, 3] * 150, 450)
    nodes.sum_duplicates()
    sizes = np.repeat(np.arange(450), np.arange(450) % 7 + 1)
    hubs = matrix([2, 0, 5] * 1000 + [3000, 1500], 3002)
    return {"stencil": sp.kronsum(line, line), "mesh": nodes[sizes][:, sizes], "hubs": hubs}


@pytest.mark.parametrize("name", structured_matrices())
@pytest.mark.parametrize("cancels", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_way_of_summing_adds_in_the_order_of_the_row(accumulator, name, cancels, dtype):
    A = sp.csr_array(structured_matrices()[name])
    A.sum_duplicates()
    drawn = np.random.default_rng(0).standard_normal(A.nnz)
    A.data = (np.sign(drawn) if cancels else drawn).astype(dtype)
    wanted = np.zeros(A.shape, dtype)
    for row, column, value in zip(*reference.edges(A), strict=True):
        reached = slice(A.indptr[column], A.indptr[column + 1])
        wanted[row, A.indices[reached]] += dtype(value) * A.data[reached]
    C = fm.spgemm(A, A)
    assert C.nnz == np.count_nonzero(wanted)
    np.testing.assert_array_equal(C.toarray(), wanted)


def test_counting_gives_the_same_product(accumulator, monkeypatch):
    for A in structured_matrices().values():
        wanted = fm.spgemm(A, A)
        with monkeypatch.context() as patch:
            patch.setattr(launcher, "SURELY_FITS", 0)
            patch.setattr(system, "memory_bytes", lambda wanted=wanted: 13 * wanted.nnz + 2**16)
            assert rows_of(fm.spgemm(A, A)) == rows_of(wanted)


def test_a_row_whose_sums_keep_returning_to_zero(accumulator):
    A = sp.csr_array(np.resize([1.0, -1.0], (2, 41)))
    check(A, sp.csr_array(np.ones((41, 6))))
    many = sp.csr_array((np.resize([1.0, -1.0], 301), np.zeros(301, int), [0, 301]), (1, 1))
    check(many, sp.csr_array((np.resize([1.0, -1.0, 0.0], 40), np.arange(40) % 2, [0, 40]), (1, 2)))


def test_an_empty_product(accumulator):
    left, right = sp.csr_array([[1.0, 0], [2, 0]]), sp.csr_array([[0, 0, 0], [1.0, 2, 3]])
    for A, B in [
        (left, right),
        (sp.csr_array([[1.0, 1]]), sp.csr_array([[2.0], [-2]])),
        (sp.csr_array((0, 2)), right),
        (left, sp.csr_array((2, 0))),
        (sp.csr_array((3, 0)), sp.csr_array((0, 4))),
    ]:
        C = fm.spgemm(A, B)
        assert (C.shape, C.nnz, C.dtype) == ((A.shape[0], B.shape[1]), 0, np.float64)


def test_nan_ranks_highest_and_infinities_stay(accumulator):
    B = sp.csr_array([[1, np.inf, np.nan, -np.inf, np.nan, 7]])
    C = fm.spgemm(sp.csr_array([[1.0]]), B, top_k=5)
    np.testing.assert_equal((C.indices, C.data), ([2, 4, 1, 5, 0], [np.nan, np.nan, np.inf, 7, 1]))


def test_columns_beyond_int32():
    B = sp.csr_array(([1.0, 2, 3, 4], [5, 2**40, 2**40, 6], [0, 2, 3, 4]), (3, 2**41))
    A = sp.csr_array([[1.0, 10, 100]])
    C = fm.spgemm(A, B, sort_indices=True, exclude=sp.csr_array(([1], [6], [0, 1]), (1, 2**41)))
    assert rows_of(C) == [[(5, 1), (2**40, 32)]]
    A.indices, A.indptr = A.indices.astype(np.int64), A.indptr.astype(np.int64)
    assert fm.spgemm(A.T, A).indices.dtype == np.int32


@pytest.mark.parametrize(
    ("left", "right", "plain", "filtered"),
    [
        (np.float32, np.float32, np.float32, np.float32),
        (np.float32, ">f8", np.float64, np.float64),
        (np.int8, np.float32, np.float32, np.float32),
        (np.int32, np.int64, np.int64, np.float64),
        (bool, bool, bool, np.float64),
        (np.complex64, np.float32, np.complex64, None),
        pytest.param(np.longdouble, np.float32, np.longdouble, None, marks=has_long_double),
    ],
)
def test_dtypes(left, right, plain, filtered):
    A, B = whole_numbers([3, 0, 9], 4, 0, True), whole_numbers([5, 1, 2, 8], 6, 1, True)
    A.data, B.data = A.data.astype(left), B.data.astype(right)
    dense_a, dense_b = (whole.astype(plain).toarray() for whole in (A, fm.plan(B).tocsr()))
    C = fm.spgemm(A, B, sort_indices=True)
    assert (type(C), C.dtype, C.has_sorted_indices) == (sp.csr_array, plain, True)
    np.testing.assert_array_equal(C.toarray(), dense_a @ dense_b)
    if filtered is None:
        with pytest.raises(TypeError, match="A has dtype"):
            fm.spgemm(A, B, top_k=9)
    else:
        C = fm.spgemm(A, B, top_k=9)
        assert_same_bits(C.toarray(), dense_a.astype(filtered) @ dense_b.astype(filtered))


def test_plans_serve_as_every_operand():
    A = whole_numbers([3, 0, 9, 2], 4, 0, False).tocsc()
    P = fm.plan(A)
    assert rows_of(fm.spgemm(P, P.T, mask=P, top_k=2)) == list(wanted_rows(A, A.T, A, top_k=2))
    assert_close(fm.spgemm(P, P, exclude=P).toarray(), (A @ A).toarray() * ~stored(A))


@needs_openmp
@pytest.mark.parametrize(
    "options", [{}, {"top_k": 5}, {"threshold": 0.1}, {"mask": matrix([40] * 910, 910)}]
)
def test_threads_do_not_change_the_bits(many_cores, options):
    A = awkward_matrix()
    first = fm.spgemm(A, A.T, workers=1, **options)
    for workers in (2, 7):
        C = fm.spgemm(A, A.T, workers=workers, **options)
        for part in ("data", "indices", "indptr"):
            assert_same_bits(getattr(C, part), getattr(first, part))


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
@pytest.mark.parametrize("order", [1, -1])
def test_a_product_too_large_for_memory_is_refused_but_a_part_of_it_is_not(dtype, order):
    n = 3_000_000
    column = sp.csr_array(np.ones((n, 1), dtype))
    row = sp.csr_array((np.ones(n, dtype), np.arange(n)[::order], [0, n]), (1, n))
    with pytest.raises(MemoryError, match=r"at least 9,000,000,000,000 entries.* 144,000\.0 GB"):
        fm.spgemm(column, row)
    assert fm.spgemm(column[:3], row, top_k=2).indices.tolist() == [0, 1] * 3


@linux_only
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_the_limits_on_addresses_and_data_count(limit):
    code = f"""
        import resource, numpy as np, scipy.sparse as sp, fusedmm as fm
        resource.setrlimit(resource.{limit}, (3 * 10**9,) * 2)
        columns = np.tile(np.arange(1000) * 1000, 100)
        B = sp.csr_array((np.ones(100_000), columns, np.arange(101) * 1000), (100, 10**6))
        print(fm.spgemm(sp.csr_array(np.ones((3000, 100))), B).nnz)
        try:
            fm.spgemm(sp.csr_array(np.ones((20_000, 1))), sp.csr_array(np.ones((1, 20_000))))
        except MemoryError as error:
            print(error)
    """
    printed = printed_by(code, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1")
    assert printed.startswith("3000000\nthe product has at least 400,000,000 entries")


def test_the_counted_size_is_checked_too(monkeypatch):
    monkeypatch.setattr(system, "memory_bytes", lambda: 10**8)
    with pytest.raises(MemoryError, match=r"9,000,000 entries, which take 0\.1 GB"):
        fm.spgemm(sp.csr_array(np.ones((3000, 1))), sp.csr_array(np.ones((1, 3000))))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"B": sp.identity(3)}, ValueError, r"B has shape \(3, 3\); expected \(2, n\)"),
        ({"B": np.eye(2)}, TypeError, "B is of type ndarray; expected a SciPy"),
        ({"mask": np.eye(2)}, TypeError, "mask is of type ndarray"),
        ({"exclude": sp.identity(3)}, ValueError, r"exclude has shape \(3, 3\); expected \(2, 2\)"),
        ({"top_k": -1}, ValueError, "top_k is -1"),
        ({"top_k": 2.0}, TypeError, "top_k is 2.0"),
        ({"threshold": np.nan}, ValueError, "threshold is NaN"),
        ({"threshold": "0.8"}, TypeError, "threshold is of type str"),
        ({"threshold": [0.8]}, TypeError, "threshold is of type list"),
        ({"progress": "yes"}, TypeError, "progress is of type str"),
        ({"sort_indices": "yes"}, TypeError, "sort_indices is of type str"),
        ({"workers": 0}, ValueError, "workers is 0"),
        *(
            (
                {name: sp.csr_array(([1.0], [7], [0, 1, 1]), (2, 2))},
                ValueError,
                f"{name} has column",
            )
            for name in ("A", "B", "mask", "exclude")
        ),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        fm.spgemm(**{"A": sp.identity(2), "B": sp.identity(2)} | options)


@pytest.mark.parametrize("name", ["cora", "wang4", "lp_osa_60"])
def test_real_matrices(name, real_graphs):
    A = sp.csr_array(sp.load_npz(real_graphs / f"{name}.npz")).astype(np.float64)
    A.data = np.random.default_rng(0).random(A.nnz) + 1
    C, wanted = fm.spgemm(A, A.T, sort_indices=True), (A @ A.T).tocsr().sorted_indices()
    np.testing.assert_equal((C.indptr, C.indices), (wanted.indptr, wanted.indices))
    np.testing.assert_allclose(C.data, wanted.data, rtol=1e-12)
