"""The features, the cost model's choices, schedules, and solvers on a plan."""

import gc
import weakref

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from per_edge import gallery
from scipy.sparse import linalg
from support import (
    assert_close,
    assert_same_bits,
    awkward_matrix,
    chosen,
    features,
    linux_only,
    matrix,
)

import fusedmm as fm
from fusedmm._backends.cpu.candidates import CPU
from fusedmm._core import system
from fusedmm._planning import model
from fusedmm._planning.choosing import Choices, choose
from fusedmm._planning.strategies import PLAIN, Strategy, Work


@pytest.fixture(autouse=True)
def _known_caches(monkeypatch):
    monkeypatch.setattr(model, "caches", lambda: (2**20, 2**25))


def features_of(A):
    return fm.plan(A)._state.structure.features


def grid(side):
    line = sp.diags([-1.0, 2.5, -1.0], [-1, 0, 1], (side, side))
    return sp.csr_array(sp.kronsum(line, line))


def test_features_of_a_block_diagonal_matrix():
    F = features_of(sp.kron(sp.identity(64), np.ones((4, 4)), "csr"))
    assert (F.longest, F.bandwidth, F.block_occupancy, F.repeated_share) == (4, 3, 1, 0.75)
    assert (F.slice_padding, F.diagonal_padding, F.products) == (0, 0.75, 256 * 16)


def test_features_of_uneven_rows():
    A = sp.csr_array(np.tri(8, 9))
    F = features_of(A)
    assert F.slice_padding == F.diagonal_padding == pytest.approx(64 / 36 - 1)
    assert (F.used_columns, F.products) == (8, (A @ A.T).sum())


def test_miss_ratios_follow_the_share_of_columns_that_fit():
    F = features_of(matrix([50] * 4096, 4096))
    for share in (0.1, 0.5, 0.9):
        assert F.miss_ratio(64, 64 * 4096 * share) == pytest.approx(1 - share, abs=0.05)
    assert F.miss_ratio(64, 64 * 4096) == 0


def test_reordering_finds_a_shuffled_grids_locality():
    order = np.random.default_rng(0).permutation(200**2)
    F = features_of(grid(200)[order][:, order])
    assert sorted(F.order) == list(range(200**2))
    assert F.miss_ratio(512, 2**19) > 0.9
    assert F.miss_ratio(512, 2**19, reorders=True) < 0.3


@pytest.mark.parametrize(
    ("build", "width", "trait"),
    [
        (lambda: grid(300), 1, lambda s: s.format == "diagonals"),
        (lambda: matrix(np.arange(50_000) * 7 % 11, 50_000), 1, lambda s: s.format == "slices"),
        (lambda: sp.kron(grid(50), np.ones((6, 6)), "csr"), 128, lambda s: s.format == "panels"),
        (lambda: matrix([400] * 5000, 150_000), 128, lambda s: s.column_block > 0),
        (lambda: matrix([40] * 2000, 2000), 32, lambda s: s == PLAIN),
    ],
)
def test_the_model_suits_the_structure(build, width, trait):
    work = Work("sum" if width > 1 else "vector", width, "float32", is_product=True)
    assert trait(choose(Choices(), CPU, work, features_of(build()), None))


def test_the_choice_does_not_depend_on_threads_or_earlier_calls():
    A, x = grid(300), features(300**2, dtype=np.float64)
    P = fm.plan(A)
    fm.spmm(P, features(300**2, 8), reduce="max")
    assert_same_bits(fm.spmv(P, x, workers=2), fm.spmv(fm.plan(A), x, workers=1))
    assert chosen(P)[-1] != PLAIN


def test_a_layout_serves_other_values_and_the_transpose():
    A, x = sp.csr_array(sp.triu(grid(300))), features(300**2, dtype=np.float64)
    P, w = fm.plan(A), features(A.nnz, dtype=np.float64)
    B = sp.csr_array((w, A.indices, A.indptr), A.shape)
    for plan, wanted in ((P, A), (P.with_values(w), B), (P.T, A.T), (P.with_values(w).T, B.T)):
        assert_close(plan @ x, wanted @ x)
        assert chosen(plan) != [PLAIN]
    assert_close(fm.spmm(P, x, values=w), B @ x)


def test_a_dropped_plan_frees_its_layouts_at_once():
    P = fm.plan(grid(300))
    P.T @ (P @ np.ones(300**2))
    held = [weakref.ref(each._state.structure.features) for each in (P, P.T)]
    gc.disable()
    del P
    alive = [each() for each in held]
    gc.enable()
    assert alive == [None, None]


@pytest.mark.parametrize(
    ("schedule", "wanted"),
    [
        ({"column_block": 50}, Strategy(50)),
        ({"column_block": 1}, Strategy(4)),
        ({"column_block": 2**62, "feature_tile": 2**62}, PLAIN),
        ({"feature_tile": 8}, Strategy(0, 8)),
        ({"column_block": 50, "feature_tile": 8}, Strategy(50, 8)),
    ],
)
def test_a_schedule_overrides_the_model(schedule, wanted):
    A, X = awkward_matrix(), features(211, 20)
    P = fm.plan(A, schedule=fm.Schedule(**schedule))
    assert_close(fm.spmm(P, X, reduce="mean"), reference.spmm(A, X, "mean"))
    assert chosen(P) == [wanted]


def test_a_schedule_turns_blocks_and_tiles_off():
    work, F = Work("sum", 128, "float32"), features_of(matrix([400] * 5000, 150_000))
    assert choose(Choices(), CPU, work, F, None) != PLAIN
    assert choose(Choices(), CPU, work, F, fm.Schedule(column_block=0, feature_tile=0)) == PLAIN


@pytest.mark.parametrize("name", list(gallery(matrix([1], 1))))
def test_edge_functions_in_column_blocks(name):
    A, schedule = awkward_matrix().tocsc(), fm.Schedule(column_block=205)
    entry, P = gallery(A)[name](), fm.plan(A, schedule=schedule)
    found = entry(P)
    assert_close(found, entry(A))
    assert_same_bits(entry(A, schedule=schedule), found)
    assert chosen(P) == [Strategy(205)]


def test_solvers_on_a_plan_with_a_layout():
    A = grid(90) + sp.diags(20 * 0.5 ** np.arange(90**2))
    P, b = fm.plan(A), np.ones(90**2)
    x, status = linalg.cg(P, b, atol=0)
    assert status == 0
    np.testing.assert_allclose(A @ x, b, atol=1e-3)
    highest = linalg.eigsh(A, 2, v0=b, return_eigenvectors=False)
    np.testing.assert_allclose(linalg.eigsh(P, 2, v0=b, return_eigenvectors=False), highest)
    singular = linalg.svds(P, 2, v0=b, return_singular_vectors=False)
    np.testing.assert_allclose(sorted(singular), sorted(highest))
    assert chosen(P)[0] != PLAIN


@linux_only
def test_cache_sizes_are_read_from_the_system(tmp_path):
    assert system.cache_bytes(tmp_path) == {}
    caches = ("1", "Data", "48K"), ("1", "Instruction", "32K"), ("2", "Unified", "1024K")
    for number, cache in enumerate(caches):
        folder = tmp_path / "cache" / f"index{number}"
        folder.mkdir(parents=True)
        for name, text in zip(("level", "type", "size"), cache, strict=True):
            (folder / name).write_text(f"{text}\n")
    assert system.cache_bytes(tmp_path) == {1: 48 * 1024, 2: 2**20}


def test_spmv_checks_its_input():
    A = matrix([3, 0, 2], 5)
    with pytest.raises(ValueError, match=r"x has shape \(5, 1\); expected \(5,\)"):
        fm.spmv(A, np.ones((5, 1)))
    assert fm.spmv(A.astype(int), np.ones(5, int)).dtype == int
    for dtype, bad in ((np.int32, 5), (np.int32, -1), (np.int64, 2**32 + 1), (np.int64, -(2**32))):
        for lengths in ([3, 0, 2], [3000], [70_000]):
            A = matrix(lengths, 5)
            A.indices = A.indices.astype(dtype)
            A.indices[-2] = bad
            with pytest.raises(ValueError, match=f"column index {bad}"):
                fm.spmv(A, np.ones(5))
        for row in (1, 127, 128, 299):
            A = matrix([3] * 300, 5)
            A.indptr = A.indptr.astype(dtype)
            A.indptr[row] += bad
            A.indptr[row] -= 3 * (bad == -1)
            with pytest.raises(ValueError, match="indptr falls"):
                fm.spmv(A, np.ones(5))
