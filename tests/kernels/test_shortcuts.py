"""A prepared executable gives what the general path gives, and leaves all else to that path."""

import weakref

import numpy as np
import pytest
import scipy.sparse as sp
from support import assert_same_bits, awkward_matrix, features, forced, matrix, operands

import fusedmm as fm
from fusedmm import _dispatch
from fusedmm._api.aggregation import PRODUCT_KEY
from fusedmm._api.plan import state_of
from fusedmm._planning.strategies import PLAIN, Strategy


class Out(np.ndarray):
    """No executable fills a subclass."""


def by_general_path(A, X, **options):
    like = fm.spmm(A, X, **options)
    return np.asarray(fm.spmm(A, X, out=Out(like.shape, like.dtype), **options))


def by_executable(A, X):
    return _dispatch.executables_for(A).run(PRODUCT_KEY, A, (X,), lambda: 2)


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix, fm.plan])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (1,), (7,), (64,)])
def test_the_same_bits(kind, dtype, shape):
    A = kind(awkward_matrix(dtype))
    for seed in range(3):
        X = features(211, *shape, dtype=dtype, seed=seed)
        wanted = by_general_path(A, X)
        assert_same_bits(by_executable(A, X), wanted)
        assert_same_bits(fm.spmm(A, X), wanted)


@pytest.mark.parametrize("kind", [sp.csr_array, fm.plan])
def test_other_operands_take_by_general_path(kind):
    A, X = kind(matrix([3, 0, 9] * 400, 40)), features(40, 6)
    _dispatch.SCIPY_EXECUTABLES[sp.csr_array].clear()
    fm.spmm(A, X), fm.spmm(A, X[:, 0].copy())
    for other in (
        np.asfortranarray(X),
        X[::-1],
        X[:, 0],
        X.astype(">f4"),
        X.astype(np.float64),
        X.reshape(40, 2, 3),
        X[:, :0],
        np.ma.array(X),
    ):
        assert by_executable(A, other) is None
        assert_same_bits(fm.spmm(A, other), by_general_path(A, np.asarray(other)))
    with pytest.raises(ValueError, match=r"X has shape \(39, 6\)"):
        fm.spmm(A, X[1:])


REPEATED = {
    "max": lambda P, X, Y, **k: fm.spmm(P, Y, reduce="max", **k),
    "unweighted": lambda P, X, Y, **k: fm.spmm(P, Y, weighted=False, **k),
    "spmv": lambda P, X, Y, **k: fm.spmv(P, Y[:, 0].copy(), **k),
    "gcn": lambda P, X, Y, **k: fm.fusedmm(P, X, Y, "gcn", **k),
    "sigmoid": lambda P, X, Y, **k: fm.fusedmm(P, X, Y, "sigmoid", **k),
    "unweighted fr": lambda P, X, Y, **k: fm.fusedmm(P, X, Y, "fr", weighted=False, **k),
    "edge_dot": fm.edge_dot,
    **{
        f"{dtype} values": lambda P, X, Y, dtype=dtype, **k: fm.spmm(
            P, Y, values=np.resize(9 * X, P.nnz).astype(dtype), **k
        )
        for dtype in ("f4", "f8", "i1")
    },
    "values by feature": lambda P, X, Y, **k: fm.spmm(
        P, Y, values=np.resize(X, (P.nnz, X.shape[1])), **k
    ),
    "values, sigmoid": lambda P, X, Y, **k: fm.fusedmm(
        P, X, Y, "sigmoid", values=np.resize(X, P.nnz), **k
    ),
}


@pytest.mark.parametrize("strategy", [PLAIN, Strategy(reorders=True), Strategy(70)], ids=str)
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_a_plan_repeats_each_call_on_new_operands(layout, strategy):
    A = matrix([0, 3, 9, 700] * 50, 200).asformat(layout)
    P, forms = (
        forced(A, strategy),
        [(5, "f4", "f4"), (1, "f4", "f4"), (5, "f8", "f4"), (5, "f8", "f8")],
    )
    for seed, (width, *dtypes) in enumerate(forms * 2):
        X, Y = (features(200, width, dtype=d, seed=seed + k) for k, d in enumerate(dtypes))
        for call in REPEATED.values():
            found = call(P, X, Y)
            assert_same_bits(found, call(forced(A, strategy), X, Y))
            out = np.empty_like(found)
            assert call(P, X, Y, out=out) is out
            assert_same_bits(out, found)


@pytest.mark.parametrize("name", REPEATED)
@pytest.mark.parametrize("width", [1, 5, 16])
def test_a_csr_matrix_gives_the_general_paths_bits(name, width):
    A, X, Y = awkward_matrix(), *operands(awkward_matrix(), width)
    found = REPEATED[name](A, X, Y)
    for out in (np.empty_like(found), Out(found.shape, found.dtype)):
        assert REPEATED[name](A, X, Y, out=out) is out
        assert_same_bits(found, np.asarray(out))


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_a_plan_repeats_sddmm(layout):
    A = matrix([0, 3, 9] * 5, 15, np.float64).asformat(layout)
    P = fm.plan(A)
    for seed, (dtype, weighted) in enumerate(2 * [(d, w) for d in "fd" for w in (True, False)]):
        X = features(15, 4, dtype=dtype, seed=seed)
        found, wanted = (fm.sddmm(each, X, X, weighted=weighted) for each in (P, fm.plan(A)))
        assert found.format == wanted.format
        assert_same_bits(found.toarray(), wanted.toarray())
        found.eliminate_zeros()  # its arrays are its own


def test_out_may_not_be_the_matrixs_own_values():
    A, X = matrix([3, 0, 5, 0], 4), features(4, 2)
    with pytest.raises(ValueError, match="out overlaps A"):
        fm.edge_dot(A, X, X, out=A.data)


@pytest.mark.parametrize("kind", [sp.csr_array, fm.plan])
def test_a_repeated_call_checks_out_and_values(kind):
    P, X, w = kind(matrix([3, 0, 5, 0], 4)), features(4, 2), features(8)
    fm.spmm(P, X), fm.spmm(P, X, values=w), fm.spmm(P, X, weighted=False)
    frozen = np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape)
    for options, message in [
        ({"out": X}, "out overlaps X"),
        ({"out": w.reshape(4, 2), "values": w}, "out overlaps values"),
        ({"out": frozen}, "read-only"),
        ({"out": features(4, 3)}, "out has shape"),
        ({"values": w[1:]}, "values has shape"),
        ({"values": w, "weighted": False}, "only one of the two"),
    ]:
        with pytest.raises(ValueError, match=message):
            fm.spmm(P, X, **options)


@pytest.mark.parametrize("name", ["gcn", "sigmoid", "edge_dot"])
def test_a_repeated_call_is_still_checked(name):
    P, X, Y = fm.plan(matrix([3, 0, 9], 4)), features(3, 2), features(4, 2)
    REPEATED[name](P, X, Y), fm.fusedmm(P, None, Y, "gcn"), fm.spmm(P, Y[:, 0].copy())
    for bad in ((X[1:], Y), (X, Y[1:]), (features(3, 3), Y), (X, Y[:, 0].copy())):
        with pytest.raises(ValueError, match="has shape"):
            REPEATED[name](P, *bad)
    with pytest.raises(ValueError, match="x has shape"):
        fm.spmv(P, Y)
    with pytest.raises(TypeError, match="weighted is of type"):
        fm.spmm(P, Y, weighted=1.0)


def test_the_stored_values_passed_as_values_count_as_any_others():
    A = sp.csr_array([[1, 2], [0, 3]])
    assert fm.spmm(A, [1, 10], values=A.data).dtype == np.float64


@pytest.mark.filterwarnings("ignore:Calling `matvec` on")  # a column, since SciPy 1.18
def test_matvec_keeps_linear_operators_rules():
    P = fm.plan(matrix([3, 0, 9], 4))
    for _ in range(2):
        assert P.matvec(features(4)).shape == (3,)
        assert P.matvec(features(4, 1)).shape == (3, 1)
        assert (P @ features(4, 2)).shape == (3, 2)
        with pytest.raises(ValueError, match="imension mismatch"):
            P.matvec(features(4, 2))


def test_a_product_in_pytorch_does_not_change_numpys_dtype():
    torch, ft = pytest.importorskip("torch"), pytest.importorskip("fusedmm.torch")
    P = fm.plan(matrix([3, 0, 9], 4, np.float64))
    assert ft.spmm(P, torch.ones(4, 2)).dtype == torch.float32
    assert (P @ np.ones((4, 2), np.float32)).dtype == np.float64


@pytest.mark.parametrize("name", REPEATED)
@pytest.mark.parametrize("width", [1, 5])
def test_one_executable_serves_csr_matrices_of_any_size(name, width, monkeypatch):
    wide = matrix([3, 0, 900] * 30, 20_000)  # whose features are prefetched
    wide.indices, wide.indptr = wide.indices.astype(np.int64), wide.indptr.astype(np.int64)
    calls = [(A, *operands(A, width)) for A in (matrix([2, 5], 6), wide, awkward_matrix())]
    wanted = []
    for call in calls:
        _dispatch.SCIPY_EXECUTABLES[sp.csr_array].clear()
        wanted.append(REPEATED[name](*call))
    if name == "f8 values" and width == 1:  # a vector is converted, and so takes the general path
        assert wanted[0].dtype == np.float64
    else:
        monkeypatch.setattr(_dispatch, "backend_for", None)
    for call, result in zip(calls, wanted, strict=True):
        assert_same_bits(REPEATED[name](*call), result)


@pytest.mark.parametrize("kind", [sp.csr_array, fm.plan])
@pytest.mark.parametrize("shape", [(), (1,), (6,)])
def test_each_pair_of_dtypes_has_its_own_executable(kind, shape):
    stored = ["?", "i1", "u4", "i8", "f4", "f8", "g", "c8"]
    matrices = [kind((4 * matrix([3, 0, 9], 12)).astype(dtype)) for dtype in stored]
    for seed in range(2):
        for A in matrices:
            for dtype in ("f2", "f4", "f8", "i4"):
                X = (9 * features(12, *shape, seed=seed)).astype(dtype)
                found, wanted = fm.spmm(A, X), by_general_path(A, X)
                np.testing.assert_array_equal(found, wanted, strict=True)


def test_a_csr_matrix_is_read_and_checked_at_each_call():
    A, X = matrix([3, 0, 5], 6), features(6, 4)
    first = fm.spmm(A, X)
    A.data = 2 * A.data
    assert_same_bits(fm.spmm(A, X), 2 * first)
    A.indices[1] = 6
    with pytest.raises(ValueError, match="6"):
        fm.spmm(A, X)
    A.indptr = A.indptr[:-1]
    with pytest.raises(ValueError, match=r"A\.indptr has 3 entries"):
        fm.spmm(A, X)


@pytest.mark.parametrize("kind", [sp.csr_array, fm.plan])
def test_an_executable_keeps_no_operand_or_matrix_alive(kind):
    _dispatch.SCIPY_EXECUTABLES[sp.csr_array].clear()
    A, X, w = kind(matrix([3, 0, 5], 6)), features(6, 4), features(8)
    results = [fm.spmm(A, X), fm.spmm(A, X, values=w)]
    held = [state_of(A)] if kind is fm.plan else [A.data, A.indices, A.indptr]
    references = list(map(weakref.ref, [A, X, w, *results, *held]))
    del A, X, w, results, held
    assert [reference() for reference in references] == [None] * len(references)


def test_a_table_does_not_grow_without_bound():
    P = fm.plan(matrix([3, 0, 5], 6))
    for width in range(1, 400):
        fm.spmm(P, features(6, width))
    assert by_executable(P, features(6, 1)) is None
    assert by_executable(P, features(6, 399)) is not None


def test_pytorch_allocates_the_result_of_an_executable(monkeypatch):
    torch, ft = pytest.importorskip("torch"), pytest.importorskip("fusedmm.torch")
    P, X = fm.plan(matrix([3, 0, 9], 4, np.float64)), torch.rand(4, 2)
    first = ft.spmm(P, X)
    monkeypatch.setattr(_dispatch, "_run_and_prepare", None)
    second = ft.spmm(P, X)
    assert torch.equal(first, second)
    second.untyped_storage().resize_(0)  # which NumPy's memory would refuse
