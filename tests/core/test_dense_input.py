"""The rules for dense input, dtypes, `out` and errors."""

import tracemalloc

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from support import (
    BFLOAT16,
    assert_close,
    assert_same_bits,
    awkward_matrix,
    each_kernel,
    each_kernel_with_out,
    expected,
    features,
    has_long_double,
    matrix,
    operands,
    run,
    small_matrix,
)

import fusedmm as fm
from fusedmm._core.pattern import NAMED_PATTERNS


def shifted(array, offset):
    memory = np.empty(array.nbytes + 128, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    view = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


LAYOUTS = {
    "transposed": np.asfortranarray,
    "every other row": lambda X: np.repeat(X, 2, axis=0)[::2],
    "every other column": lambda X: np.repeat(X, 2, axis=-1)[..., ::2],
    "rows reversed": lambda X: X[::-1].copy()[::-1],
    "columns reversed": lambda X: X[..., ::-1].copy()[..., ::-1],
    "part of wider rows": lambda X: np.concatenate([X, X], axis=-1)[..., : X.shape[-1]],
    "on a cache line": lambda X: shifted(X, 0),
    "off a cache line": lambda X: shifted(X, 4),
    "unaligned": lambda X: shifted(X, 1),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS.keys())


@each_kernel
@each_layout
def test_layout_does_not_change_a_bit(kernel, layout):
    A = awkward_matrix()
    X, Y = operands(A, 20)
    assert_same_bits(run(kernel, A, layout(X), layout(Y)), run(kernel, A, X, Y))


@each_layout
def test_layouts_of_heads_and_values(layout):
    A = small_matrix()
    X, Y, values = features(10, 3, 4), features(13, 3, 4), features(A.nnz, 3)
    assert_same_bits(fm.spmm(A, layout(Y), values=layout(values)), fm.spmm(A, Y, values=values))
    assert_same_bits(fm.edge_dot(A, layout(X), layout(Y)), fm.edge_dot(A, X, Y))
    y, weights = features(13), features(A.nnz)
    assert_same_bits(fm.spmm(A, layout(y), values=layout(weights)), fm.spmm(A, y, values=weights))


@each_kernel
@pytest.mark.parametrize("part", [np.s_[:1], np.s_[:, :1], np.s_[:1, :1]], ids=str)
def test_broadcast_views(kernel, part):
    A = small_matrix()
    X, Y = (np.broadcast_to(array[part], array.shape) for array in operands(A, 20))
    assert_close(run(kernel, A, X, Y), expected(kernel, A, X, Y))


def test_broadcast_values():
    A, X = small_matrix(), features(13, 4)
    for values in (np.broadcast_to(2.0, A.nnz), np.broadcast_to([1.0, 2, 3, 4], (A.nnz, 4))):
        assert_close(fm.spmm(A, X, values=values), reference.spmm(A, X, values=values))


@each_kernel
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, np.asmatrix, memoryview, lambda X: X.astype(">f8")]
)
def test_anything_that_asarray_takes(kernel, convert):
    A = small_matrix()
    X, Y = operands(A, 3, np.float64)
    assert_same_bits(run(kernel, A, convert(X), convert(Y)), run(kernel, A, X, Y))


@each_kernel
@pytest.mark.parametrize("wrap", [sp.csr_array, sp.coo_matrix, lambda Y: fm.plan(sp.csr_array(Y))])
def test_a_sparse_operand_points_the_way(kernel, wrap):
    A = small_matrix()
    X, Y = operands(A, 3)
    with pytest.raises(TypeError, match=r"is sparse.*\.toarray\(\).*spgemm"):
        run(kernel, A, X, wrap(Y))


@each_kernel
@pytest.mark.parametrize(
    ("values", "feature", "result"),
    [
        ("f4", "f4", "f4"),
        ("f8", "f4", "f8"),
        ("f4", "f8", "f8"),
        ("?", "f4", "f4"),
        ("i1", "f4", "f4"),
        ("i8", "f4", "f8"),
        ("f4", "i2", "f4"),
        ("f4", "i4", "f8"),
        ("f8", "f2", "f2"),
        ("i8", "f2", "f2"),
        (np.longdouble, "f2", "f2"),
        ("f8", BFLOAT16, BFLOAT16),
        ("i8", BFLOAT16, BFLOAT16),
    ],
)
def test_result_dtype(kernel, values, feature, result):
    A = small_matrix()
    A.data = (A.data * 3).astype(values)
    X, Y = ((3 * array).astype(feature) for array in operands(A, 4))
    if kernel in ("edge_dot", "attention"):  # they do not read the values
        result = np.float64 if X.dtype.kind == "i" else feature
    if kernel == "sddmm" and np.dtype(result).itemsize == 2:
        result = np.float32
    actual = run(kernel, A, X, Y)
    assert actual.dtype == result
    assert_close(actual, expected(kernel, A, X, Y))


@pytest.mark.parametrize(
    ("x", "y", "result"),
    [
        ("f4", "f8", "f8"),
        ("f2", "f4", "f4"),
        ("f2", BFLOAT16, "f4"),
        (BFLOAT16, "f8", "f8"),
        (BFLOAT16, "?", BFLOAT16),
        ("i4", "?", "f8"),
    ],
)
def test_features_of_two_dtypes(x, y, result):
    A = small_matrix()
    X, Y = (2 * features(10, 4)).astype(x), features(13, 4).astype(y)
    actual = fm.fusedmm(A, X, Y, "sigmoid", weighted=False)
    assert actual.dtype == result
    assert_close(actual, reference.fusedmm(A, X, Y, "sigmoid", weighted=False))


WIDENED = {
    **{how: lambda A, X, Y, how=how: fm.spmm(A, Y, reduce=how) for how in reference.AOPS},
    **{name: lambda A, X, Y, name=name: fm.fusedmm(A, X, Y, name) for name in NAMED_PATTERNS},
    "sddmm": lambda A, X, Y: fm.sddmm(A, X, Y).data,
}


@pytest.mark.parametrize("name", WIDENED)
@pytest.mark.parametrize("width", [2, 3, 7, 16, 37, 150])
def test_float32_features_beside_a_float64_matrix_count_as_float64(name, width):
    A, call = awkward_matrix(np.float64), WIDENED[name]
    X, Y = (features(rows, width, seed=rows) for rows in A.shape)
    for given in (A, A.tocoo(), P := fm.plan(A), P):
        found = call(given, X, Y)
        assert found.dtype == np.float64
        assert_close(found, call(given, X.astype(float), Y.astype(float)))


@pytest.mark.parametrize("name", WIDENED)
@pytest.mark.parametrize("form", [sp.csr_array, fm.plan])
def test_they_are_not_copied(name, form):
    A = form(matrix([4] * 50, 20_000, np.float64))
    X, Y = features(50, 64), features(20_000, 64)
    tracemalloc.start()
    WIDENED[name](A, X, Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Y.nbytes / 5


def test_only_operands_that_are_read_count():
    A = small_matrix(np.float64)
    X, Y = operands(A, 4)
    assert fm.spmm(A, Y, weighted=False).dtype == np.float32
    assert fm.spmm(A, Y, values=np.ones(A.nnz, np.float32)).dtype == np.float32
    assert fm.sddmm(A, X, Y, weighted=False).dtype == np.float32
    assert fm.fusedmm(A, X.astype(complex), Y, "gcn", weighted=False).dtype == np.float32
    only_x = fm.Pattern("row", "none", "relu", "none", "sum")
    assert fm.fusedmm(A, X, Y.astype(complex), only_x, weighted=False).dtype == np.float32


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (0,)], ids=str)
@pytest.mark.parametrize(
    ("values", "feature"),
    [
        ("i8", "i8"),
        ("i1", "u1"),
        ("?", "?"),
        ("c8", "f4"),
        ("f8", "c8"),
        ("c8", "f2"),
        pytest.param("g", "f8", marks=has_long_double),
    ],
)
def test_plain_products_without_a_kernel_are_scipys(values, feature, shape):
    A = small_matrix()
    A.data = (A.data * 100).astype(values)
    X = (abs(features(13, *shape)) * (2**55 if feature == "i8" else 100)).astype(feature)
    promoted = X.reshape(13, int(np.prod(shape))).astype(np.result_type(values, feature))
    wanted = (A @ promoted).reshape(10, *shape)
    for given in (A, fm.plan(A)):
        actual = fm.spmm(given, X)
        assert actual.dtype == wanted.dtype
        np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("options", [{"reduce": "mean"}, {"reduce": "max"}, {"weighted": False}])
def test_other_integer_products_are_float64(options):
    A, X = sp.csr_array([[1, 2], [0, 3]]), np.array([[2], [7]])
    assert_same_bits(fm.spmm(A, X, **options), reference.spmm(A, X, **options))
    assert_same_bits(fm.spmm(A, X, values=A.data), reference.spmm(A, X))


@pytest.mark.parametrize("kernel", ["spmm_max", "edge_dot", "sddmm", "sigmoid"])
@pytest.mark.parametrize("dtype", [complex, pytest.param(np.longdouble, marks=has_long_double)])
def test_other_dtypes_without_a_kernel_raise(kernel, dtype):
    A = small_matrix()
    X, Y = operands(A, 3)
    with pytest.raises(TypeError, match=f"[XY] has dtype {np.dtype(dtype)}; expected float16"):
        run(kernel, A, X, Y.astype(dtype))


@pytest.mark.parametrize("name", ["float8_e5m2", "float8_e4m3fn", "int4", "timedelta64[s]"])
def test_dtypes_that_no_kernel_reads_are_refused(name):
    A, X = sp.identity(4, format="csr"), np.ones((4, 2))
    odd = np.ones(4, np.dtype(name))
    for argument, call in {
        "values": lambda: fm.spmm(A, X, values=odd),
        "X": lambda: fm.spmm(A, odd),
        "w": lambda: fm.plan(A).with_values(odd),
    }.items():
        with pytest.raises(TypeError, match=f"{argument} has dtype"):
            call()


@each_kernel_with_out
@each_layout
def test_out_is_overwritten_and_returned(kernel, layout):
    A = awkward_matrix()
    X, Y = operands(A, 5)
    wanted = run(kernel, A, X, Y)
    out = layout(np.full_like(wanted, np.nan))
    assert run(kernel, A, X, Y, out=out) is out
    assert_same_bits(out, wanted)


@each_kernel_with_out
def test_a_strided_out_leaves_its_gaps_alone(kernel):
    A = small_matrix()
    X, Y = operands(A, 5)
    wanted = run(kernel, A, X, Y)
    room = np.full((len(wanted), 2, *wanted.shape[1:]), 7, np.float32)
    run(kernel, A, X, Y, out=room[:, 0])
    assert (room[:, 1] == 7).all()


def test_nothing_to_compute_leaves_no_stale_out():
    A, X = sp.csr_array((3, 3)), np.ones((3, 2))
    assert not fm.spmm(A, X, reduce="min", out=np.ones((3, 2))).any()
    assert not fm.fusedmm(A, X, X, "fr", out=np.ones((3, 2))).any()
    assert not fm.spmm(A, X.astype(complex), out=np.ones((3, 2), complex)).any()
    assert not fm.edge_dot(sp.identity(3), X[:, :0], X[:, :0], out=np.ones(3)).any()


def test_out_may_interleave_with_an_input():
    A, both = sp.identity(4, format="csr"), np.arange(24.0).reshape(4, 6)
    fm.spmm(A, both[:, :3], out=both[:, 3:])
    np.testing.assert_array_equal(both[:, 3:], both[:, :3])


def bad_calls():
    A, X, w = sp.csr_array(np.ones((3, 3))), np.ones((3, 3)), np.ones(9)
    C, frozen = A.tocoo(), np.ones((3, 3))
    B, D = A.tobsr((3, 3)), A.todia()
    frozen.flags.writeable = False
    repeated = np.lib.stride_tricks.as_strided(np.ones(5), (3, 3), (8, 8))
    return [
        (lambda: fm.spmm(X, X), TypeError, "A is of type ndarray; expected a SciPy sparse"),
        (lambda: fm.spmm(A, None), TypeError, "X is None"),
        (lambda: fm.spmm(A, ["a", "b", "c"]), TypeError, "X has dtype <U1"),
        (lambda: fm.spmm(A, [[1], [2, 3], [4]]), ValueError, "X cannot be read as an array"),
        (lambda: fm.spmm(A, 2.0), ValueError, r"X has shape \(\); expected \(3,\)"),
        (lambda: fm.spmm(A, X[:2]), ValueError, r"X has shape \(2, 3\); expected .*\(3, d\)"),
        (lambda: fm.spmm(A, X[..., None, None]), ValueError, r"X has shape \(3, 3, 1, 1\)"),
        (lambda: fm.spmm(A, X, reduce="amax"), ValueError, "reduce is 'amax'; expected one of"),
        (lambda: fm.spmm(A, X, reduce=max), TypeError, "reduce is .*; expected one of 'sum'"),
        (lambda: fm.spmm(A, X, weighted=w), TypeError, "weighted is of type ndarray"),
        (lambda: fm.spmm(A, X, values=w, weighted=False), ValueError, "values .* weighted=False"),
        (
            lambda: fm.spmm(A, X, values=w[1:]),
            ValueError,
            r"values has shape \(8,\); expected \(9,",
        ),
        (lambda: fm.spmm(A, X, values=np.ones((9, 2))), ValueError, r"expected .* \(9, 3\)"),
        (lambda: fm.spmm(A, X, values=w * 1j), TypeError, "values has dtype complex128"),
        (lambda: fm.spmm(A * 1j, X, reduce="max"), TypeError, "A has dtype complex128"),
        (lambda: fm.spmm(A, X, out=[0]), TypeError, "out is of type list"),
        (lambda: fm.spmm(A, X, out=w), ValueError, r"out has shape \(9,\); expected \(3, 3\)"),
        (lambda: fm.spmm(A, X, out=X.astype("f4")), TypeError, "float32; expected float64"),
        (lambda: fm.spmm(A, X, out=frozen), ValueError, "out is read-only"),
        (lambda: fm.spmm(A, X, out=repeated), ValueError, "out has elements that share memory"),
        (lambda: fm.spmm(A, X, out=X.T), ValueError, "out overlaps X"),
        (lambda: fm.spmm(A, X, values=w, out=w.reshape(3, 3)), ValueError, "out overlaps values"),
        (lambda: fm.edge_dot(A, X, X, out=A.data), ValueError, "out overlaps A"),
        (lambda: fm.spmm(D, X, out=D.data[:3]), ValueError, "out overlaps A"),
        (lambda: fm.spmm(B, X, out=B.data[0]), ValueError, "out overlaps A"),
        (lambda: fm.edge_dot(C, X, X, out=C.data), ValueError, "out overlaps A"),
        (lambda: fm.edge_dot(A, X, X[:, :2]), ValueError, r"Y has shape \(3, 2\); expected \(3, 3"),
        (lambda: fm.sddmm(A, X[:, None], X[:, None]), ValueError, r"expected \(3, d\)"),
        (lambda: fm.fusedmm(A, frozen, X, "fr", out=X), ValueError, "out overlaps Y"),
        (lambda: fm.fusedmm(A, None, X, "fr"), TypeError, "X is None"),
        (lambda: fm.fusedmm(A, X[:2], X, "gcn"), ValueError, r"X has shape \(2, 3\)"),
        (lambda: fm.fusedmm(A, X, X, "gat"), ValueError, "pattern is 'gat'; expected a Pattern"),
        (lambda: fm.fusedmm(A, X, X, 3), TypeError, "pattern is 3"),
        (lambda: fm.fusedmm(A, X, X, "fr", values=np.ones((9, 3))), ValueError, "values has shape"),
    ]


@pytest.mark.parametrize(("call", "error", "message"), bad_calls())
def test_errors_name_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_one_dimensional_sparse_array_is_refused():
    A = sp.coo_array(np.ones(3))
    if A.ndim != 1:
        pytest.skip("this SciPy has no one-dimensional sparse arrays")
    with pytest.raises(ValueError, match=r"A has shape \(3,\); expected two dimensions"):
        fm.spmm(A, np.ones(3))
