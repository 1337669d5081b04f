"""Infinities, NaN, ties, subnormals, 16-bit rounding and the accuracy of the scalar functions."""

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from support import (
    BFLOAT16,
    assert_close,
    assert_same_bits,
    awkward_matrix,
    each_float,
    each_kernel,
    each_reduction,
    expected,
    matrix,
    operands,
    run,
    small_matrix,
)

import fusedmm as fm

pytestmark = pytest.mark.usefixtures("isa")
each_half = pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=["float16", "bfloat16"])


def one_row(edges):
    return sp.csr_array(np.ones((1, edges), np.float32))


def scalar_stage(sop, s):
    pattern = fm.Pattern("col", "none", sop, "none", "sum")
    return fm.fusedmm(one_row(1), None, s[None], pattern)[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sop", reference.SOPS)
def test_scalar_functions_are_within_four_ulps(sop, dtype):
    limits = np.finfo(dtype)
    sizes = np.concatenate(
        [
            np.geomspace(float(limits.tiny), float(limits.max) / 2, 3000),
            np.linspace(0, 20, 6001),
            np.linspace(20, 1.2 * np.log(float(limits.max)), 3000),
            [np.inf, np.nan],
        ]
    )
    s = np.concatenate([sizes, -sizes]).astype(dtype)
    if sop == "fr":
        s = s[(s > -0.5) | ~(s >= -2)]  # 1 + 1/s cancels near -1, however it is computed
    with np.errstate(all="ignore"):
        wanted = reference.SOPS[sop](reference.exact(s)).astype(dtype)
    np.testing.assert_allclose(scalar_stage(sop, s), wanted, rtol=4 * limits.eps, atol=limits.tiny)


@each_float
@each_kernel
@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("width", [1, 3, 19])
def test_non_finite_features(kernel, dtype, special, width):
    A = small_matrix()
    # Every column in turn, as the last vector overlaps some of them.
    for column in range(width):
        X, Y = operands(A, width, dtype)
        Y[A.indices[0], column] = Y[0, column] = X[6, column] = special
        assert_close(run(kernel, A, X, Y), expected(kernel, A, X, Y), column)


@each_reduction
@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("place", [0, 300, 19_999])
def test_one_non_finite_neighbour_anywhere_in_a_split_row(reduce, special, place):
    X = np.ones((20_000, 2), np.float32)
    X[place, 0] = special
    assert_close(
        fm.spmm(one_row(20_000), X, reduce=reduce), reference.spmm(one_row(20_000), X, reduce)
    )


@each_float
@pytest.mark.parametrize(("reduce", "infinity"), [("max", -np.inf), ("min", np.inf)])
def test_a_real_infinity_is_not_mistaken_for_an_empty_row(reduce, infinity, dtype):
    A = matrix([2, 0, 9000], 3)
    result = fm.spmm(A, np.full((3, 1), infinity, dtype), reduce=reduce, weighted=False)
    assert_same_bits(result, np.array([[infinity], [0], [infinity]], dtype))


@each_reduction
def test_empty_rows_give_positive_zero(reduce):
    A = awkward_matrix()
    X, Y = operands(A, 20)
    empty = np.diff(A.indptr) == 0
    pattern = fm.Pattern("add", "sum", "exp", "add_vec", reduce)
    for result in (fm.spmm(A, Y, reduce=reduce), fm.fusedmm(A, X, Y, pattern)):
        assert_same_bits(result[empty], np.zeros((empty.sum(), 20), np.float32))


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("first", [0.0, -0.0])
@pytest.mark.parametrize("edges", [2, 20_000])
def test_the_first_stored_edge_wins_a_tie(reduce, first, edges):
    # Only the sign of a zero shows who won. The first stored edge has the last column.
    columns = np.arange(edges)[::-1]
    A = sp.coo_array((np.ones(edges), (np.zeros(edges, int), columns)))
    X = np.full(edges, -first)
    X[-1] = first
    for given in (A, fm.plan(A), fm.plan(A.T).T):
        assert_same_bits(fm.spmm(given, X, reduce=reduce), np.array([first]))


def test_an_explicit_zero_is_an_edge():
    A = sp.csr_array(([0.0, 1.0], [0, 1], [0, 2]))
    assert fm.spmm(A, [5.0, -4.0], reduce="max") == 0
    assert fm.spmm(A, [5.0, -4.0], reduce="mean") == -2
    assert np.isnan(fm.spmm(A, [np.inf, 1.0]))


@pytest.mark.parametrize("name", ["fr", "linlog", "forceatlas", "student_t"])
def test_forces_attract_and_coincident_points_exert_none(name):
    Z = np.array([[1, 2], [1, 2], [3, 1]], np.float32)
    forces = fm.fusedmm(sp.csr_array([[1, 1, 0], [0, 0, 1], [0, 0, 1]]), Z, Z, name)
    np.testing.assert_array_equal(np.sign(forces), [[0, 0], [1, -1], [0, 0]])


def test_close_points_far_from_the_origin_keep_their_digits():
    Z = np.array([[1000.0] * 8, [1000.001] * 8], np.float32)
    A = sp.csr_array(np.ones((2, 2), np.float32))
    assert_close(fm.fusedmm(A, Z, Z, "fr"), reference.fusedmm(A, Z, Z, "fr"))


@each_half
@pytest.mark.parametrize("width", [1, 20])
def test_a_16_bit_sum_does_not_stick_on_a_hub(dtype, width):
    X = np.ones((20_480, width), dtype)
    assert_same_bits(fm.spmm(one_row(20_480), X), np.full((1, width), 20_480, dtype))
    assert_same_bits(fm.spmm(one_row(20_480), X * 8, reduce="mean"), (X * 8)[:1])


@each_half
def test_every_16_bit_number_is_read_exactly(dtype):
    stored = np.arange(2**16, dtype=np.uint16).view(dtype)
    identity = sp.csr_array(sp.identity(2**16, np.float32))
    ones = np.ones((2**16, 1), dtype)
    with np.errstate(invalid="ignore"):  # ARM flags the signalling NaNs
        wanted = stored.astype(np.float32)
    np.testing.assert_array_equal(fm.sddmm(identity, ones, stored[:, None]).data, wanted)
    np.testing.assert_array_equal(fm.spmm(identity, np.ones(2**16, "f"), values=stored), wanted)


@each_half
def test_16_bit_results_round_to_nearest_even(dtype):
    shift = 13 if dtype == np.float16 else 16
    kept = np.arange(2 ** (32 - shift), step=1 if shift == 16 else 7, dtype=np.uint32) << shift
    half = 1 << (shift - 1)
    values = (kept[:, None] + np.uint32([0, half - 1, half, half + 1])).view(np.float32).ravel()
    result = fm.spmm(one_row(1), np.ones((1, len(values)), dtype), values=values[None])
    with np.errstate(all="ignore"):
        wanted = values.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(result[0].astype(np.float32), wanted)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_subnormals_survive(dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    assert fm.spmm(one_row(50_000), np.full((50_000, 9), tiny))[0, 0] / tiny == 50_000
    assert scalar_stage("exp", np.log(dtype([tiny * 1024]))) / tiny == 1024
    assert (tiny * dtype(2)).view(f"u{tiny.itemsize}") == 2  # nor are they flushed afterwards
