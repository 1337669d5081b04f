import numpy as np
import pytest
import scipy.sparse as sp
from support import assert_same_bits, matrix

import fusedmm as fm


def shuffled(A):
    """The matrix, and the first number of each of its vertices."""
    order = np.random.default_rng(0).permutation(A.shape[0])
    return sp.csr_array(A)[order][:, order], order


def planted(communities, size, per_row=16):
    """An eighth of the edges leave their community."""
    rng, vertices = np.random.default_rng(0), communities * size
    rows = np.repeat(np.arange(vertices), per_row // 2)
    near = rows // size * size + rng.integers(0, size, len(rows))
    columns = np.where(rng.random(len(rows)) < 1 / 8, rng.integers(0, vertices, len(rows)), near)
    A = sp.coo_array((np.ones(len(rows)), (rows, columns)), (vertices, vertices))
    return (A + A.T).tocsr()


def grid(side):
    line = sp.diags([1.0, 1.0, 1.0], [-1, 0, 1], (side, side))
    return sp.csr_array(sp.kronsum(line, line))


@pytest.mark.parametrize("seed", range(30))
def test_the_order_is_a_permutation(seed):
    rng = np.random.default_rng(seed)
    vertices = int(rng.integers(1, 400))
    lengths = rng.geometric(rng.choice([0.9, 0.4, 0.05]), vertices) - 1
    order = fm.reorder(matrix(lengths, vertices, seed=seed))
    assert order.dtype == np.int64
    np.testing.assert_array_equal(np.sort(order), np.arange(vertices))


@pytest.mark.parametrize(
    "A",
    [
        sp.csr_array((0, 0)),
        sp.csr_array((5, 5)),
        sp.csr_array(sp.identity(7)),
        sp.csr_array(np.ones((9, 9))),
        sp.csr_array(sp.diags([1.0], [1], (3000, 3000))),
        sp.csr_array((np.ones(3000), np.arange(3000), np.r_[0, [3000] * 3000])),
    ],
    ids=["no vertices", "no edges", "only loops", "a clique", "a path", "a star"],
)
def test_extreme_graphs(A):
    np.testing.assert_array_equal(np.sort(fm.reorder(A)), np.arange(A.shape[0]))


def test_only_the_structure_counts():
    A = matrix(np.random.default_rng(0).integers(0, 9, 5000), 5000)  # unsorted, with repeats
    wanted = fm.reorder(A, workers=1)
    ones = sp.csr_array((np.ones(A.nnz), A.indices.copy(), A.indptr.copy()), A.shape)
    ones.sum_duplicates()
    wide = ones.copy()
    wide.indices, wide.indptr = wide.indices.astype(np.int64), wide.indptr.astype(np.int64)
    for same in (ones, wide, A.tocoo(), A.T, ones + ones.T, sp.csc_matrix(ones), fm.plan(A)):
        assert_same_bits(fm.reorder(same), wanted)
    assert_same_bits(fm.reorder(A, workers=2), wanted)


def test_communities_come_together():
    A, first_numbers = shuffled(planted(40, 200))
    communities = first_numbers[fm.reorder(A)] // 200
    assert np.count_nonzero(np.diff(communities)) < 2 * 40  # a shuffled order changes 7,800 times


def test_a_mesh_gets_its_neighbours_back():
    A, _ = shuffled(grid(100))
    order = fm.reorder(A)
    edges = A[order][:, order].tocoo()
    assert np.mean(abs(edges.row - edges.col) <= 100) > 0.9  # shuffled, only the diagonal is


def test_the_unknowns_of_a_node_stay_neighbours():
    A, first_numbers = shuffled(sp.kron(grid(30), np.ones((3, 3))))
    nodes = (first_numbers[fm.reorder(A)] // 3).reshape(-1, 3)
    assert (nodes == nodes[:, :1]).all()


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match=r"shape \(2, 3\); expected a square"):
        fm.reorder(sp.csr_array(np.ones((2, 3))))
    with pytest.raises(TypeError, match="A "):
        fm.reorder(np.ones((2, 2)))
    damaged = sp.csr_array(np.ones((2, 2)))
    damaged.indices[1] = 2
    with pytest.raises(ValueError, match="A"):
        fm.reorder(damaged)
