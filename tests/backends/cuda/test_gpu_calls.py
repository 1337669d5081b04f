"""Operands, results, devices, plans and errors on a GPU."""

import pickle

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from gpu_support import cupy, cupy_sparse, needs_shim, on_gpu, up
from support import assert_close, assert_same_bits, features, matrix, printed_by, small_matrix

import fusedmm as fm
from fusedmm._backends.cuda import matrices
from fusedmm._planning.strategies import Mapping

A, X, Y = small_matrix(), features(10, 8), features(13, 8)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_every_form_of_the_matrix(layout):
    given = A.asformat(layout)
    wide = given.copy()
    for name in ("row", "col") if layout == "coo" else ("indptr", "indices"):
        setattr(wide, name, getattr(wide, name).astype(np.int64))
    for form in (up(given), up(wide), given, fm.plan(given), fm.plan(up(given))):
        assert_close(fm.spmm(form, up(Y)).get(), reference.spmm(given, Y))
        sampled = fm.sddmm(form, up(X), up(Y))
        assert sampled.format == fm.sddmm(form if type(form) is fm.Plan else given, X, Y).format
        assert type(sampled).__name__.endswith("_array") or not hasattr(cupy_sparse, "csr_array")
        places, values = reference.edges(sampled.get())[:2], sampled.data.get()
        np.testing.assert_array_equal(places, reference.edges(given)[:2])
        assert_close(values, reference.sddmm(given, X, Y))


def test_spmv_and_a_plan_as_an_operator():
    P, wanted = fm.plan(A), reference.spmm(A, Y)
    assert_close(on_gpu(fm.spmv, A, Y[:, 0]), wanted[:, 0])
    assert_close((P @ up(Y)).get(), wanted)
    assert_close(P.T.dot(up(X)).get(), reference.spmm(A.T, X))
    assert_close((P @ up(A.T)).get().toarray(), reference.exact((A @ A.T).toarray()))


def test_strides_alignment_and_out():
    wanted = on_gpu(fm.spmm, A, Y)
    shifted = up(np.c_[Y[:, :1], Y])[:, 1:]
    for given in (shifted, up(np.ascontiguousarray(Y.T)).T, up(np.repeat(Y[::-1], 2, 0))[::-2]):
        assert_same_bits(fm.spmm(A, given).get(), wanted)
    for out in (up(X), up(np.c_[X, X])[:, ::2], up(np.zeros(81, np.float32))[1:].reshape(10, 8)):
        assert fm.spmm(A, up(Y), out=out, workers=3) is out
        assert_same_bits(np.ascontiguousarray(out.get()), wanted)


@pytest.mark.parametrize("shape", [(0, 13), (10, 0), (10, 13)])
def test_no_edges(shape):
    empty, (m, n) = sp.csr_array(shape, dtype=np.float32), shape
    assert_same_bits(on_gpu(fm.spmm, empty, Y[:n], reduce="max"), np.zeros((m, 8), np.float32))
    assert on_gpu(fm.edge_dot, empty, X[:m], Y[:n]).shape == (0,)
    assert on_gpu(fm.edge_softmax, empty, X[:0]).shape == (0, 8)


def test_dtypes_follow_the_cpu():
    for values, wanted in ((np.float64, np.float64), (np.int8, np.float32), (bool, np.float32)):
        given = sp.csr_array((np.ceil(A.data * 3).astype(values), A.indices, A.indptr), A.shape)
        found = fm.spmm(given, up(Y)).get()
        assert found.dtype == wanted
        assert_close(found, reference.spmm(given, Y))


def test_constants_that_a_function_holds_may_be_anywhere():
    W = features(8, 3)
    for held in (W, up(W)):
        found = fm.aggregate(A, lambda y, c, held=held: c * (y @ held), fm.cols(up(Y)), 2.5)
        assert_close(found.get(), 2.5 * reference.spmm(A, Y, weighted=False) @ W)


def test_a_plan_keeps_its_copy_and_pickles_without_it(monkeypatch):
    P, uploads, upload = fm.plan(A), [], matrices._upload
    monkeypatch.setattr(matrices, "_upload", lambda *given: uploads.append(1) or upload(*given))
    first = fm.spmm(P, up(Y)).get()
    fm.edge_dot(P, up(X), up(Y))
    assert len(uploads) == 1
    assert b"cupy" not in pickle.dumps(P)
    assert_same_bits(fm.spmm(P.with_values(2 * P.data), up(Y)).get(), 2 * first)


def test_tune_times_the_mappings_and_cusparse():
    B = matrix([3, 0, 90] * 9, 13).tocoo().tocsr()  # cuSPARSE takes no repeats
    P = fm.tune(fm.spmm, B, up(Y), budget=100)
    (record,) = pickle.loads(pickle.dumps(P))._state.choices.records.values()
    assert isinstance(record.choice, Mapping)
    assert all(trial.seconds > 0 for trial in record.trials)
    assert "cuSPARSE algorithm 2" in P.explain()
    assert_close(fm.spmm(P, up(Y)).get(), reference.spmm(B, Y))
    assert_close(fm.spmm(P, Y), reference.spmm(B, Y))
    assert fm.tune(fm.spmm, B, up(Y), budget=100)._state.choices.records == P._state.choices.records


@pytest.mark.parametrize(
    ("layout", "part", "place", "value", "message"),
    [
        ("csr", "indices", 3, 13, "column index 13"),
        ("csr", "indices", 3, -1, "column index -1"),
        ("csr", "indptr", 2, 50, "indptr"),
        ("csr", "indptr", 0, -4, "indptr"),
        ("csr", "indptr", 10, 99, "indptr"),
        ("csc", "indices", 0, 10, "row index 10"),
        ("coo", "row", 0, 10, "row index 10"),
        ("coo", "col", 0, -2, "column index -2"),
    ],
)
def test_broken_structure_is_refused(layout, part, place, value, message):
    given = up(A.asformat(layout))
    getattr(given, part)[place] = value
    for call in (lambda: fm.spmm(given, up(Y)), lambda: fm.spgemm(up(A.T), given)):
        with pytest.raises(ValueError, match=message):
            call()


def overlapping():
    both = up(features(15, 8))
    return fm.spmm(A, both[:13], out=both[5:])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fm.spmm(up(A), Y), ValueError, "X is on the CPU; expected it on GPU 0"),
        (lambda: fm.spmm(A, up(Y), values=A.data), ValueError, "values is on the CPU"),
        (lambda: fm.spmm(A, up(Y), out=X), ValueError, "out is on the CPU"),
        (lambda: fm.spmm(A, Y, out=up(X)), ValueError, "X is on the CPU"),
        (lambda: fm.spmm(A, up(X)), ValueError, r"X has shape \(10, 8\)"),
        (lambda: fm.spmm(A, up(A.T)), TypeError, "X is sparse"),
        (lambda: fm.spmm(up(X), up(Y)), TypeError, "A is of type ndarray"),
        (lambda: on_gpu(fm.spmm, A, Y.astype(int)), TypeError, "expected a floating dtype"),
        (lambda: on_gpu(fm.spmm, A, Y + 1j), TypeError, "X has dtype complex64"),
        (lambda: on_gpu(fm.spmm, A, Y, out=Y), ValueError, "out has shape"),
        (lambda: on_gpu(fm.spmm, A, Y, out=X.astype(float)), TypeError, "out has dtype"),
        (lambda: on_gpu(fm.spmm, A, Y, reduce="most"), ValueError, "reduce"),
        (lambda: on_gpu(fm.spmm, A, Y, workers=0), ValueError, "workers"),
        (lambda: on_gpu(fm.spmm, A, Y, width=3), TypeError, r"spmm\(\) got an unexpected"),
        (lambda: on_gpu(fm.spgemm, A, A), ValueError, "B has shape"),
        (lambda: on_gpu(fm.edge_dot, A, X, Y[:, :3]), ValueError, "Y has shape"),
        (lambda: on_gpu(fm.edge_softmax, A, X), ValueError, "scores has shape"),
        (lambda: on_gpu(fm.attention, A, X, Y[:, :3], Y), ValueError, "K has shape"),
        (lambda: on_gpu(fm.attention, A, X, Y, Y[:, None]), ValueError, "Q has shape"),
        (lambda: on_gpu(fm.additive_attention, A, X, Y, Y, att=X), ValueError, "att has shape"),
        (lambda: on_gpu(fm.aggregate, A, abs, fm.cols(X)), ValueError, "has shape"),
        (lambda: fm.spgemm(A, up(Y)), TypeError, "B is of type ndarray"),
        (overlapping, ValueError, "out overlaps"),
        (
            lambda: on_gpu(fm.edgewise, A, lambda k, W: W[k], fm.edges(np.arange(A.nnz)), Y),
            ValueError,
            "fn indexes out of range",
        ),
        (
            lambda: fm.spmv(sp.coo_array((1, 2**31)), up(Y[0])),
            ValueError,
            "expected at most 2147482624 on a GPU",
        ),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@needs_shim
def test_a_call_runs_on_its_operands_device_and_the_current_stream():
    from shim.runtime import launches

    P, stream = fm.plan(A), cupy.cuda.Stream()
    fm.spmm(P, up(Y))
    with cupy.cuda.Device(1):
        there = up(Y)
    with stream:
        stream.ptr = 5
        assert fm.spmm(P, there).device.id == 1
    assert launches[-1] == ("walk", 1, 5)
    with pytest.raises(ValueError, match=r"on GPUs \[0, 1\]; expected all on one"):
        fm.spmm(up(A), there)


def test_the_cpu_functions_import_no_gpu_library():
    code = """
        import sys, numpy as np, scipy.sparse as sp, fusedmm as fm
        fm.spmm(sp.identity(3), np.ones(3))
        print([name for name in sys.modules if "cupy" in name or "fusedmm._backends.cuda" in name])
    """
    assert printed_by(code) == "[]"
