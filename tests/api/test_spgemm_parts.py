"""The ways in which spgemm skips work: pruning, dot products under a mask, and known structures."""

import gc
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_bits, linux_only, matrix, needs_openmp, printed_by, whole_numbers

import fusedmm as fm
from fusedmm._api.plan import state_of
from fusedmm._backends.cpu.spgemm import product, pruning
from fusedmm._core import system
from fusedmm._kernels import KnownProduct


def documents(rows, seed, signs=False, dtype=np.float64, is_canonical=True):
    """Whole-number weights on Zipf's words, the rarer the heavier, with near copies among them."""
    rng = np.random.default_rng(seed)
    words = (rng.zipf(1.25, (rows, 12)) - 1) % 300
    words[rows // 2 :, :9] = words[: rows - rows // 2, :9]
    data = np.ceil(np.log2(words + 1.5)) * (rng.choice([-1, 1, 1], words.shape) if signs else 1)
    indptr = np.arange(rows + 1) * 12
    A = sp.csr_array((data.ravel().astype(dtype), words.ravel(), indptr), (rows, 300))
    A.indices, A.indptr = A.indices.astype(np.int32), A.indptr.astype(np.int32)
    if is_canonical:
        A.sum_duplicates()
    return A


def assert_same(found, wanted, has_order=False):
    if not has_order:
        found, wanted = found.sorted_indices(), wanted.sorted_indices()
    for part in ("indptr", "indices", "data"):
        assert_same_bits(getattr(found, part), getattr(wanted, part))


def whole_and_pruned(A, B, way, **options):
    """The second takes this cutoff and first round. Also return the products that it saves."""
    saved = []

    def forced(op, A, B, passes):
        pruning.choose_pruning(op, A, B, passes)
        saved.append(passes.prune(*way, 50) if passes.is_ordered else None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(product, "may_prune", lambda *_: False)
        whole = fm.spgemm(A, B, **options)
        patch.setattr(product, "may_prune", lambda *_: True)
        patch.setattr(product, "choose_pruning", forced)
        return whole, fm.spgemm(A, B, **options), saved[0]


@settings(max_examples=80)
@given(st.data())
def test_pruning_gives_the_filtered_product(data):
    seed, draw = data.draw(st.integers(0, 999)), lambda *among: data.draw(st.sampled_from(among))
    dtype, signs, is_canonical = draw(np.float32, np.float64), draw(0, 1), draw(0, 1)
    B = documents(draw(900, 4000), seed, signs, dtype, is_canonical)
    B.data *= np.repeat(2.0 ** (np.arange(B.shape[0]) % draw(1, 3)), np.diff(B.indptr))
    A, scale = B[:40], 2.0 ** draw(0, 0, -30, 30)
    A.data *= scale
    top_k = draw(None, 1, 5, 70, 300)
    options = {
        "threshold": draw(60 * scale, 200 * scale, *([None, -scale] if top_k else [])),
        "exclude": draw(None, sp.eye(*(40, B.shape[0]))),
    }
    way = draw(0.3, 0.65, 0.9), draw(False, True)
    whole, pruned, _ = whole_and_pruned(A, draw(B.T, B.T.tocsr()), way, top_k=top_k, **options)
    assert_same(pruned, whole, has_order=top_k is not None)


@pytest.mark.parametrize("options", [{"threshold": 200}, {"top_k": 2}])
def test_the_rows_of_that_test_are_pruned(options):
    B = documents(4000, 0)
    assert whole_and_pruned(B[:40], B.T, (0.65, "top_k" in options), **options)[2] > 50_000


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("power", [-0.9, -0.5, 0.5, 0.9])
def test_pruning_at_the_ends_of_the_range(dtype, power):
    B, scale = documents(2000, 1, True, dtype), 2.0 ** int(np.finfo(dtype).maxexp * power)
    A = B[:30]
    A.data, B.data = A.data * dtype(scale), B.data / dtype(scale)
    whole, pruned, _ = whole_and_pruned(A, B.T, (0.65, True), threshold=150, top_k=9)
    assert whole.nnz > 30
    assert_same(pruned, whole, has_order=True)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 1e308])
@pytest.mark.parametrize("side", [0, 1])
def test_pruning_keeps_nan_and_infinities(special, side):
    B = documents(2000, 2)
    operands = B[:20], B
    operands[side].data[B.indptr[3]] = special  # in the commonest word
    whole, pruned, _ = whole_and_pruned(operands[0], B.T, (0.65, False), threshold=200)
    assert special == -np.inf or not np.isfinite(whole.data).all()
    assert_same(pruned, whole)


@needs_openmp
@pytest.mark.parametrize("options", [{"threshold": 0.7}, {"top_k": 4}])
def test_a_join_of_sorted_rows_has_the_whole_products_bits(many_cores, options):
    A = documents(3000, 3, dtype=np.float32)
    A.data /= np.repeat(np.sqrt((A * A).sum(axis=1)), np.diff(A.indptr))
    whole = whole_and_pruned(A, A.T, (0.5, False), **options)[0]
    for workers in (1, 5):
        assert_same(fm.spgemm(A, A.T, workers=workers, **options), whole)


def test_the_threshold_is_strict_and_keeps_nan():
    one, B = sp.csr_array([[1.0]]), sp.csr_array([[0.8, 0.9, np.nan, np.inf, -np.inf, -1]])
    for dtype in (np.float32, np.float64):
        for threshold, kept in {
            0.8: [1, 2, 3],
            np.inf: [2],
            1e300: [2, 3],
            -np.inf: [0, 1, 2, 3, 5],
            -1: [0, 1, 2, 3],
        }.items():
            C = fm.spgemm(one.astype(dtype), B.astype(dtype), threshold=threshold)
            assert sorted(C.indices) == kept


@linux_only
def test_memory_under_a_threshold_follows_the_result():
    code = """
        import resource, numpy as np, scipy.sparse as sp, fusedmm as fm
        resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9,) * 2)
        column = sp.csr_array(np.arange(1.0, 20_001)[:, None])
        print(fm.spgemm(column, column.T, threshold=19_999**2).nnz)
    """
    assert printed_by(code, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1") == "3"


def test_too_many_entries_above_the_threshold_are_refused(monkeypatch):
    monkeypatch.setattr(system, "memory_bytes", lambda: 10**7)
    column = sp.csr_array(np.ones((10**6, 1)))
    with pytest.raises(MemoryError, match="more entries above the threshold than fit"):
        fm.spgemm(column, column.T, threshold=0.5)


@pytest.mark.parametrize("options", [{}, {"threshold": 200}, {"top_k": 3}])
def test_a_progress_bar(capsys, options):
    A = documents(1500, 0)
    assert_same(fm.spgemm(A, A.T, progress=True, **options), fm.spgemm(A, A.T, **options))
    assert "1500/1500" in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
@pytest.mark.parametrize("is_canonical", [False, True])
def test_a_small_mask_takes_dot_products(layout, is_canonical, monkeypatch):
    B, mask = documents(1500, 4, True, is_canonical=is_canonical), matrix([0, 3, 1400] * 20, 1500)
    mask.indices[1::3] = mask.indices[::3][: mask.nnz // 3 + 1][: len(mask.indices[1::3])]
    A, transposed, real = B[:60], [], product._transposed
    A.data[A.indptr[4]], B.data[B.indptr[mask.indices[0]] + 2] = np.inf, np.inf
    monkeypatch.setattr(product, "_transposed", lambda *given: transposed.append(1) or real(*given))
    monkeypatch.setattr(product, "_TRANSPOSING_COST", 0)
    found = fm.spgemm(A, B.T.asformat(layout), mask=mask)
    assert transposed
    monkeypatch.setattr(product, "dense_from", lambda *_: 2**62)
    wanted = fm.spgemm(A, B.T, mask=mask)
    assert found.nnz == wanted.nnz
    np.testing.assert_array_equal(found.toarray(), wanted.toarray())


def test_scoring_pairs_of_a_product_of_ten_to_the_twelve():
    n = 10**6
    A = sp.csr_array(np.c_[np.arange(n) % 7.0, np.ones(n)])
    pairs = sp.csr_array((np.ones(n), np.arange(n)[::-1], np.arange(n + 1)), (n, n))
    wanted = np.arange(n) % 7.0 * (np.arange(n)[::-1] % 7) + 1
    np.testing.assert_array_equal(fm.spgemm(A, A.T, mask=pairs).data, wanted)


REPEATED = {
    "short rows": lambda: (matrix([0, 1, 3, 9] * 900, 500), matrix([2, 0, 7, 30] * 125, 4000)),
    "long rows": lambda: (matrix([300, 2, 900], 40), matrix([200] * 40, 700, seed=1)),
    "a mesh": lambda: [sp.csr_array(sp.kron(matrix([20] * 30, 30), np.ones((5, 5))))] * 2,
    "a row of over 2**16": lambda: (matrix([3, 1], 3), matrix([90_000] * 3, 200_000)),
}


@pytest.mark.parametrize("name", REPEATED)
@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("sort_indices", [False, True])
def test_a_repeated_product_gives_the_plain_ones_bits(many_cores, name, layout, sort_indices):
    P, Q = (fm.plan(M.asformat(layout)) for M in REPEATED[name]())
    rng = np.random.default_rng(0)
    for step, dtype in enumerate("ffddf"):
        drawn = (rng.standard_normal(M.nnz).astype(dtype) for M in (P, Q))
        values = [np.round(each) if step % 2 else each for each in drawn]  # these cancel
        p, q = P.with_values(values[0]), Q.with_values(values[1])
        found = fm.spgemm(p, q, sort_indices=sort_indices, workers=step + 1)
        wanted = fm.spgemm(p.tocsr(), q.tocsr(), sort_indices=sort_indices)
        assert_same(found, wanted, has_order=True)
        found.indices[:], found.indptr[:] = 0, 0  # its arrays are its own
    (known,) = state_of(P).structure.products[state_of(Q).structure][sort_indices]
    assert isinstance(known, KnownProduct)


def test_a_known_structure_goes_with_either_plan():
    P, Q = (fm.plan(whole_numbers([5] * 30, 30, seed)) for seed in (0, 1))
    gc.disable()
    try:
        for _ in range(2):
            fm.spgemm(P, Q), fm.spgemm(P, P)
        structures = [weakref.ref(state_of(each).structure) for each in (P, Q)]
        del Q
        assert len(state_of(P).structure.products) == 1
        del P
        assert [each() for each in structures] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(("name", "threshold"), [("trigrams", 0.6), ("newsgroups", 0.3)])
def test_real_joins(name, threshold, real_graphs):
    from sklearn.feature_extraction.text import TfidfTransformer

    B = sp.csr_array(TfidfTransformer().fit_transform(sp.load_npz(real_graphs / f"{name}.npz")))
    A = B[-1000:]
    whole, pruned, saved = whole_and_pruned(A, B.T, (0.65, True), threshold=threshold, top_k=10)
    assert saved > 0
    assert_same(pruned, whole, has_order=True)
    wanted = (A[:50] @ B.T).toarray()
    best = np.sort(wanted, axis=1)[:, :-11:-1]
    np.testing.assert_allclose(pruned[:50].data, best[best > threshold], rtol=1e-5)
