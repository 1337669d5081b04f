"""partition."""

import numpy as np
import pictures
import pytest
import scipy.sparse as sp

import fusedmm as fm
from fusedmm._bench.inputs import power_law_graph


@pytest.fixture(params=["order", "metis"])
def method(request):
    if request.param == "metis":
        pytest.importorskip("pymetis")
    return request.param


def test_a_shuffled_grid_is_cut_along_few_rows(method):
    order = np.random.default_rng(0).permutation(3600)
    A = pictures.grid(60, 60)[order][:, order]
    owners = fm.partition(A, 4, method=method)
    rows, columns = A.nonzero()
    is_cut = owners[rows] != owners[columns]
    assert len(set(zip(owners[rows[is_cut]], columns[is_cut], strict=True))) < 1.5 * 4 * 60
    np.testing.assert_array_equal(fm.partition(fm.plan(A), 4, method=method, workers=1), owners)


@pytest.mark.parametrize("parts", [2, 7])
def test_both_vertices_and_edges_are_balanced(method, parts):
    dense = sp.triu(power_law_graph(500, 20_000, 0.3))
    A = sp.csr_array(sp.block_diag([dense, pictures.grid(40, 40), sp.csr_array((900, 900))]))
    owners = fm.partition(A, parts, method=method)
    for loads in (np.bincount(owners), np.bincount(owners, np.diff(A.indptr))):
        assert (len(loads), loads.max() < 1.05 * loads.mean()) == (parts, True)


@pytest.mark.parametrize(
    "A", [sp.csr_array((0, 0)), sp.eye_array(6), pictures.full_tree(9, 8), pictures.grid(1, 4)]
)
@pytest.mark.parametrize("parts", [1, 3, 20])
def test_tiny_graphs(method, A, parts):
    owners = fm.partition(A, parts, method=method)
    assert (owners.shape, owners.dtype) == (A.shape[:1], np.int64)
    assert set(owners) <= set(range(parts))


def test_errors():
    for A, options, message in [
        (sp.eye_array(2, 3), {"parts": 2}, "expected a square"),
        (sp.eye_array(2), {"parts": 0}, "parts is 0"),
        (sp.eye_array(2), {"parts": 2, "method": "x"}, "method is 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fm.partition(A, **options)
