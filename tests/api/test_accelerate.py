"""An accelerated matrix against SciPy's own, and inside scikit-learn."""

import copy
import io
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STORED, matrix, whole_numbers

import fusedmm as fm
from fusedmm._dispatch import scipy_products

CLASSES = [sp.csr_array, sp.csc_array, sp.csr_matrix, sp.csc_matrix]
DTYPES = [np.float32, np.float64, np.float64, np.int8, np.int64, bool, np.complex64, np.longdouble]
each_class = pytest.mark.parametrize("kind", CLASSES)


@pytest.fixture(scope="module")
def calls():
    """Even the smallest product runs on our kernels, and is noted here."""
    noted = []

    def noting(function):
        return lambda *given, **named: noted.append(function) or function(*given, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scipy_products, "SCIPY_EXECUTABLES", {})
        patch.setattr(scipy_products, "_scipy_is_as_fast", lambda *_: False)
        for name in ("dense_product", "execute"):
            patch.setattr(scipy_products, name, noting(getattr(scipy_products, name)))
        yield noted


def is_accelerated(M):
    return fm.accelerate(M) is M


def outcome(operation, *operands):
    try:
        return operation(*operands)
    except Exception as error:
        return error


def assert_alike(found, wanted):
    """The operands are whole numbers, so nothing is rounded."""
    if isinstance(wanted, Exception):
        assert (type(found), str(found)) == (type(wanted), str(wanted))
        return
    assert isinstance(found, type(wanted))
    assert np.shape(found) == np.shape(wanted)
    assert np.result_type(found) == np.result_type(wanted)
    if sp.issparse(wanted):
        assert found.nnz == wanted.nnz
        if isinstance(wanted, sp.csr_array | sp.csc_array):  # a matrix's index dtype is arbitrary
            assert (
                found.indices.dtype == found.indptr.dtype == wanted.indices.dtype or not found.nnz
            )
        found, wanted = found.toarray(), wanted.toarray()
    np.testing.assert_array_equal(found, wanted)


PRODUCTS = {
    "M @ x": lambda M, x: M @ x,
    "x @ M": lambda M, x: x @ M,
    "M.T @ x": lambda M, x: M.T @ x,
    "M.dot(x)": lambda M, x: M.dot(x),
    "M * x": lambda M, x: M * x,
    "x * M": lambda M, x: x * M,
}
OPERANDS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda X: X[::-1, ::-1],
    lambda X: X[:, 0],
    lambda X: X[0],
    lambda X: X[:, :1],
    lambda X: X[:, :0],
    lambda X: X[None],
    lambda X: X[0, 0],
    lambda X: X.tolist(),
    lambda X: X.view(np.matrix),
    lambda X: X.astype(X.dtype.newbyteorder()),
    lambda X: fm.accelerate(sp.csc_array(X)),
    *CLASSES,
    sp.coo_array,
    sp.bsr_array,
    sp.lil_matrix,
    sp.dia_array,
]


def insert_an_entry(M):
    M[0, 1] = M[2, 2] = 1


def reverse_indices(M):
    M.indices[:] = M.indices[::-1].copy()
    M.has_canonical_format = M.has_sorted_indices = False


CHANGES = [
    lambda M: None,
    lambda M: M.data.fill(1),
    lambda M: setattr(M, "data", M.data[::-1]),
    reverse_indices,
    lambda M: M.sort_indices(),
    lambda M: M.sum_duplicates(),
    lambda M: M.eliminate_zeros(),
    lambda M: M.setdiag(1),
    lambda M: M.resize(7, 7),
    lambda M: M.__imul__(2),
    insert_an_entry,
]


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@settings(max_examples=500)
@given(st.data())
def test_products_between_changes_are_scipys(calls, data):
    seed, draw = data.draw(st.integers(0, 99)), lambda among: data.draw(st.sampled_from(among))
    A = whole_numbers([draw([0, 3, 12])] + [4, 0, 9] * 2, draw([7, 7, 9]), seed)
    A.data = A.data.astype(draw(DTYPES[:3] + DTYPES))
    M = draw(CLASSES)(A)
    index = draw([np.int32, np.int64])
    M.indices, M.indptr = M.indices.astype(index), M.indptr.astype(index)
    X, plain = fm.accelerate(M), copy.deepcopy(M)
    for step in range(3):
        dense = np.random.default_rng([seed, step]).integers(-2, 3, (7, 7))
        x = draw(OPERANDS)(dense.astype(draw(DTYPES[:3] + DTYPES)))
        product = PRODUCTS[draw(list(PRODUCTS))]
        own = sp.csc_array(x) if sp.issparse(x) and is_accelerated(x) else x
        assert_alike(outcome(product, X, x), outcome(product, plain, own))
        change = draw(CHANGES)
        assert_alike(outcome(change, X if draw([True, False]) else M), outcome(change, plain))


@each_class
def test_every_product_runs_on_the_kernels(calls, kind):
    M = kind(whole_numbers([4, 0, 9] * 3, 9, 0))
    X, dense = fm.accelerate(M), np.arange(81.0).reshape(9, 9)
    for product in (
        lambda X: X @ dense,
        lambda X: X @ dense[0],
        lambda X: dense @ X,
        lambda X: dense[0] @ X,
        lambda X: X.T @ dense.T,
        lambda X: X @ X.T,
        lambda X: M @ X,
        lambda X: X @ M.tocoo(),
    ):
        calls.clear()
        assert_alike(product(X), product(M))
        assert len(calls) == 1


@each_class
def test_what_is_derived_is_accelerated(kind):
    M = kind(whole_numbers([4, 0, 9] * 3, 9, 0, True))
    X = fm.accelerate(M)
    assert isinstance(X, kind)
    assert X.data is M.data
    assert not is_accelerated(M)
    for derive in (
        lambda X: X.T,
        lambda X: X.T.T,
        lambda X: X.copy(),
        lambda X: X.astype(np.float32),
        lambda X: X[2:5],
        lambda X: X[:, 1:],
        lambda X: X[[3, 1, 1]],
        lambda X: X[:, [0, 2]],
        lambda X: X[np.arange(9) % 2 == 0],
        lambda X: X + X,
        lambda X: X - M,
        lambda X: M - X,
        lambda X: 2 * X,
        lambda X: X / 2,
        lambda X: -X,
        abs,
        lambda X: X.power(2),
        lambda X: X.multiply(X),
        lambda X: X @ X,
        lambda X: X.tocsr(),
        lambda X: X.tocsc(),
        lambda X: X.asformat("csc"),
        lambda X: X > 0,
        lambda X: X.conj(),
        lambda X: X.sorted_indices(),
        copy.copy,
        copy.deepcopy,
        lambda X: pickle.loads(pickle.dumps(X)),
    ):
        assert_alike(derive(X), derive(M))
        assert is_accelerated(derive(X))
    assert repr(X) == repr(M)


@pytest.mark.parametrize("layout", ["coo", "lil", "dok", "bsr", "dia"])
@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
def test_other_formats_become_csr(kind, layout):
    M = kind(whole_numbers([4, 0, 9], 5, 0, True)).asformat(layout)
    assert_alike(fm.accelerate(M), M.tocsr())


@each_class
def test_an_index_out_of_range_is_an_error(calls, kind):
    X = fm.accelerate(kind(np.ones((3, 3))))
    X.indices[4] = 2**30
    for other in (X, np.ones(3), np.ones((3, 20))):
        with pytest.raises(ValueError, match="out of range"):
            X @ other


def test_a_users_subclass_keeps_its_methods():
    class Counts(sp.csr_array):
        def total(self):
            return self.sum()

    assert fm.accelerate(Counts(np.eye(3))).total() == 3


@pytest.mark.parametrize("given", [np.eye(2), [[1.0]], None, fm.plan(sp.identity(2))])
def test_anything_else_is_refused(given):
    with pytest.raises(TypeError, match=r"M is of type \w+; expected a SciPy sparse"):
        fm.accelerate(given)


def test_it_is_saved_as_scipys_and_serves_every_function():
    M, file = matrix([4, 0, 9], 5), io.BytesIO()
    X = fm.accelerate(M)
    sp.save_npz(file, X)
    file.seek(0)
    assert_alike(sp.load_npz(file), M)
    assert b"fusedmm" not in pickle.dumps(M)
    assert b"fusedmm._" not in pickle.dumps(X)
    assert_alike(fm.spmm(X, np.ones((5, 2))), fm.spmm(M, np.ones((5, 2))))


def test_a_stored_pickle():
    X = pickle.loads((STORED / "accelerated-v1.pickle").read_bytes())
    assert is_accelerated(X)
    assert (X @ [1, 10]).tolist() == [21, 30]


def estimators():
    from sklearn import decomposition, linear_model

    return [
        decomposition.TruncatedSVD(4, random_state=0),
        decomposition.NMF(3, random_state=0, max_iter=2000),
        decomposition.PCA(3, svd_solver="arpack", random_state=0),
        linear_model.LogisticRegression(tol=1e-10, max_iter=1000),
        linear_model.Ridge(tol=1e-12),
    ]


@pytest.mark.parametrize("estimator", estimators(), ids=lambda each: type(each).__name__)
@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
def test_scikit_learn(calls, kind, estimator):
    M, y = kind(abs(matrix([6, 9] * 40, 30, np.float64))), np.arange(80) % 3
    calls.clear()
    found, wanted = (
        getattr(fitted, "components_", getattr(fitted, "coef_", None))
        for fitted in (copy.copy(estimator).fit(each, y) for each in (fm.accelerate(M), M))
    )
    assert calls
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_it_survives_checks_folds_and_workers():
    from sklearn.dummy import DummyClassifier
    from sklearn.model_selection import cross_val_score
    from sklearn.utils import check_array

    X = fm.accelerate(matrix([50] * 6000, 100))  # so large that joblib maps it, read-only
    for options in ({}, {"copy": True}, {"dtype": np.float64}, {"accept_sparse": "csc"}):
        assert is_accelerated(check_array(X, **{"accept_sparse": True} | options))

    def is_right(estimator, fold, y):
        G = np.ones((fold.shape[0], 9), np.float32)
        return fm.accelerate(fold) is fold and np.allclose(
            fold.T @ G, fold.toarray().T @ G, atol=1e-3
        )

    folds = cross_val_score(
        DummyClassifier(), X, np.arange(6000) % 2, scoring=is_right, cv=2, n_jobs=2
    )
    assert folds.tolist() == [1, 1]
