import copy
import operator
import pickle
import weakref

import numpy as np
import pytest
import reference
import scipy.sparse as sp
import scipy.sparse.linalg as linalg
from support import (
    STORED,
    assert_close,
    assert_same_bits,
    features,
    linux_only,
    operands,
    printed_by,
    small_matrix,
)

import fusedmm as fm


@pytest.fixture(params=["csr", "csc", "coo"])
def A(request):
    A = small_matrix(np.float64)
    if request.param == "coo":
        rows, columns, values = (array[::-1] for array in reference.edges(A))
        return sp.coo_array((values, (rows, columns)), A.shape)
    return A if request.param == "csr" else A.T


def test_data_and_tocoo_are_in_edge_order(A):
    P = fm.plan(A)
    assert (P.shape, P.nnz, P.dtype) == (A.shape, A.nnz, A.dtype)
    assert_same_bits(P.data, A.data.copy())
    np.testing.assert_equal(reference.edges(P.tocoo()), reference.edges(A))


def test_tocsr_keeps_duplicates(A):
    converted = fm.plan(A).tocsr()
    assert (type(converted), converted.nnz) == (sp.csr_array, A.nnz)
    assert_close(converted.toarray(), A.toarray())


def test_nothing_reaches_a_plan(A):
    P, X = fm.plan(A), features(A.shape[1], 3)
    before = P @ X
    for outside in (A, P.tocsr(), P.tocoo(), fm.sddmm(P, *operands(A, 2))):
        outside.data[:] = 9
        (outside.col if outside.format == "coo" else outside.indices)[:] = 0
    with pytest.raises(ValueError, match="read-only"):
        P.data[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        P.data.flags.writeable = True
    assert P.data is not P.data  # so that setting a shape or dtype on it changes nothing
    assert_same_bits(P @ X, before)


def test_the_transpose_is_cached_and_keeps_the_edge_order(A):
    P = fm.plan(A)
    X, Y = operands(A, 4)
    assert P.T is P.T is P.transpose() is P.H
    assert P.T.T is P
    assert_same_bits(P.T.data, P.data)
    assert_close(P.T @ X, reference.spmm(A.T, X))
    assert_close(fm.edge_dot(P.T, Y, X), reference.edge_dot(A, X, Y))


def test_a_transpose_does_not_keep_its_original_alive(A):
    P = fm.plan(A)
    transposed, original = P.T, weakref.ref(P)
    del P
    assert original() is None
    np.testing.assert_equal(reference.edges(transposed.T.tocoo()), reference.edges(A))


@linux_only
def test_a_very_wide_plan_is_transposed_without_its_rows():
    code = """
        import pickle, resource, numpy as np, scipy.sparse as sp, fusedmm as fm
        resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9,) * 2)
        H = sp.csr_array(([1.0, 2, 3], [5, 1_999_999_999, 0], [0, 1, 2, 3]), (3, 2 * 10**9))
        P = fm.plan(H)
        T = pickle.loads(pickle.dumps(P.T.with_values(2 * P.T.data)))
        print(P.T.T is P, T.shape, T.nnz, T.tocoo().row.tolist(), T.T.data.tolist())
    """
    printed = printed_by(code, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1")
    assert printed == "True (2000000000, 3) 3 [5, 1999999999, 0] [2.0, 4.0, 6.0]"


def test_such_a_transpose_multiplies():
    H, x = sp.csr_array(([1.0, 2, 3], [5, 1_999_999, 5], [0, 1, 2, 3]), (3, 2 * 10**6)), np.ones(3)
    T = fm.plan(H).T
    assert_same_bits(T @ x, H.T @ x)
    assert_same_bits(fm.spgemm(H, T).toarray(), (H @ H.T).toarray())
    assert_same_bits((T.T @ T).toarray(), (H @ H.T).toarray())


def test_with_values(A):
    P, X, w = fm.plan(A), features(A.shape[1], 3), features(A.nnz)
    wanted = reference.spmm(A, X, values=w)
    Q = P.with_values(w)
    w[:] = 0
    assert Q.dtype == np.float32
    assert_close(Q @ X, wanted)
    assert_close(P @ X, reference.spmm(A, X))
    assert_same_bits(Q.T.data, Q.data)
    assert P.with_values(w.astype(np.float16)).tocsr().dtype == np.float32
    with pytest.raises(ValueError, match=rf"w has shape \(2,\); expected \({A.nnz},\)"):
        P.with_values([1, 2])


def test_sddmm_is_csr_only_in_csr_order(A):
    X, Y = operands(A, 3)
    S = fm.sddmm(fm.plan(A), X, Y)
    assert S.format == ("csr" if A.format == "csr" else "coo")
    np.testing.assert_equal(reference.edges(S)[:2], reference.edges(A)[:2])
    assert fm.sddmm(fm.plan(A.tocsr().tocoo()), X, Y).format == "csr"


def test_products(A):
    P, dense = fm.plan(A), A.toarray()
    X, Y = operands(A, 4, np.float64)
    assert isinstance(P, linalg.LinearOperator)
    assert_close(P @ Y[:, 0], dense @ Y[:, 0])
    assert_close(P @ Y.reshape(-1, 2, 2), (dense @ Y).reshape(-1, 2, 2))
    assert_close(P.matvec(Y[:, 1]), dense @ Y[:, 1])
    assert_close(P.rmatmat(X), dense.T @ X)
    assert_close(X.T @ P, X.T @ dense)
    assert_close((2 * P + P) @ Y, 3 * dense @ Y)
    assert_close((P.T @ P) @ Y, dense.T @ dense @ Y)
    product = P @ sp.coo_matrix(Y)
    assert type(product) is sp.csr_array
    assert_close(product.toarray(), dense @ Y)
    with pytest.raises(ValueError, match="B has shape"):
        P @ sp.coo_array(X)


def assert_sparse_product(product, wanted):
    assert type(product) is sp.csr_array
    assert_close(product.toarray(), wanted)


@pytest.mark.parametrize(
    "multiply",
    [
        operator.matmul,
        operator.mul,
        operator.imatmul,
        lambda P, Q: P.dot(Q),
        lambda P, Q: P(Q),
        lambda P, Q: P.matmat(Q),
        lambda P, Q: P.H.rmatmat(Q),
        lambda P, Q: Q.__rmatmul__(P),
    ],
)
def test_two_plans_give_the_sparse_product(A, multiply):
    P, dense = fm.plan(A), A.toarray()
    assert_sparse_product(multiply(P.T, P), dense.T @ dense)
    imaginary = multiply(P.with_values(1j * P.data), P.T)
    assert_sparse_product(imaginary.imag, dense @ dense.T)
    column = fm.plan(sp.csr_array(np.ones((A.shape[1], 1))))
    assert_sparse_product(multiply(P, column), dense.sum(1, keepdims=True))
    with pytest.raises(ValueError, match="B has shape"):
        multiply(P, P)


@pytest.mark.parametrize("multiply", [operator.matmul, operator.mul])
@pytest.mark.parametrize("kind", [sp.csr_array, sp.coo_array, sp.csc_matrix])
@pytest.mark.parametrize("is_accelerated", [False, True])
@pytest.mark.parametrize("width", [1, 4])
def test_a_sparse_matrix_stands_on_either_side(A, multiply, kind, is_accelerated, width):
    def sparse(dense):
        return fm.accelerate(kind(dense)) if is_accelerated else kind(dense)

    X, Y = operands(A, width, np.float64)
    assert_sparse_product(multiply(fm.plan(A), sparse(Y)), A @ Y)
    assert_sparse_product(multiply(sparse(X.T), fm.plan(A)), X.T @ A)


def test_a_repeated_product_follows_the_new_values(A):
    P, dense = fm.plan(A), A.toarray()
    for step in range(1, 5):
        assert_sparse_product(P.with_values(step * P.data) @ P.T, step * dense @ dense.T)
    assert_sparse_product(P @ P.T @ P, dense @ dense.T @ dense)


def test_a_product_with_another_operator_stays_an_operator(A):
    P, dense, x = fm.plan(A), A.toarray(), features(A.shape[1])
    for product in ((1 * P.T) @ P, P.T @ linalg.aslinearoperator(A)):
        assert isinstance(product, linalg.LinearOperator)
        assert_close(product @ x, dense.T @ dense @ x)


def test_sparse_rows_and_columns_stay_sparse(A):
    P, (m, n) = fm.plan(A), A.shape
    assert_close(P.dot(sp.csr_array(np.ones((n, 1)))).toarray(), A.toarray().sum(1, keepdims=True))
    assert_close((sp.csr_array(np.ones((1, m))) @ P).toarray(), A.toarray().sum(0, keepdims=True))
    with pytest.raises(ValueError, match="B has column index 7"):
        P @ sp.csr_array(([1.0], [7], [0] + [1] * n), (n, 2))


def test_a_complex_adjoint_conjugates():
    A = sp.csr_array([[1j, 2], [0, 3 - 1j]])
    np.testing.assert_array_equal(fm.plan(A).H @ np.eye(2), A.toarray().conj().T)


def test_scipy_solves_with_a_plan():
    A = sp.diags([-1.0, 4.0, -1.0], [-1, 0, 1], (50, 50), "csr")
    x, status = linalg.cg(fm.plan(A), np.ones(50), atol=0)
    assert status == 0
    np.testing.assert_allclose(A @ x, 1, atol=1e-3)


@pytest.mark.parametrize(
    "clone", [lambda P: pickle.loads(pickle.dumps(P)), copy.deepcopy, copy.copy]
)
def test_pickling_keeps_the_edge_order(A, clone):
    P = fm.plan(A)
    for original in (P, P.T):
        restored, X = clone(original), features(original.shape[1], 3)
        np.testing.assert_equal(
            reference.edges(restored.tocoo()), reference.edges(original.tocoo())
        )
        assert_same_bits(restored @ X, original @ X)
        assert not restored.data.flags.writeable


def test_a_plan_pickled_in_format_1_opens():
    P = pickle.loads((STORED / "plan-v1.pickle").read_bytes())
    np.testing.assert_equal(reference.edges(P.tocoo()), ([1, 0, 1, 1], [2, 1, 0, 2], [1, 2, 0, 4]))
    assert_same_bits(P @ np.float32([1, 10, 100]), np.float32([20, 500]))


def test_a_plan_pickled_in_format_2_opens_with_its_schedule():
    P = pickle.loads((STORED / "plan-v2.pickle").read_bytes())
    np.testing.assert_equal(reference.edges(P.tocoo()), ([1, 0, 1, 1], [2, 1, 0, 2], [1, 2, 0, 4]))
    assert P._state.choices.schedule == fm.Schedule(feature_tile=16, column_block=2)
    assert P.T._state.choices.schedule == P._state.choices.schedule


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "format version 99.*upgrade"),
        ({"edge_ids": np.array([0, 0])}, "damaged"),
        ({"edge_ids": np.array([1, 2])}, "damaged"),
        ({"edge_ids": np.array([1, 0, 5])}, "damaged"),
        ({"indices": np.array([0, 7])}, "out of range"),
    ],
)
def test_a_damaged_or_newer_pickle_is_refused(change, message):
    state = fm.plan(sp.identity(2)).__getstate__() | change
    with pytest.raises(ValueError, match=message):
        fm.Plan.__new__(fm.Plan).__setstate__(state)


def test_explain():
    text = fm.plan(small_matrix()).explain()
    assert "10 x 13, 68 edges, float32" in text
    assert "longest 40, 4 empty" in text
    assert "0 x 0" in fm.plan(sp.csr_array((0, 0))).explain()


def test_plan_arguments(A):
    P = fm.plan(A, schedule=None)
    assert fm.plan(P) is P
    with pytest.raises(TypeError, match="schedule is 8; expected None"):
        fm.plan(A, schedule=8)
