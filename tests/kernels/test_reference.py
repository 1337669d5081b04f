"""Every stage member, dtype, index type and width against the reference, per instruction set."""

import itertools

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FLOATS,
    KERNELS,
    assert_close,
    awkward_matrix,
    each_float,
    each_kernel,
    each_reduction,
    expected,
    features,
    matrix,
    operands,
    partial_sums,
    run,
    small_matrix,
)

import fusedmm as fm

pytestmark = pytest.mark.usefixtures("isa")

ALL_PATTERNS = [
    stages
    for stages in itertools.product(
        reference.VOPS, reference.ROPS, reference.SOPS, reference.MOPS, reference.AOPS
    )
    if stages[3] != "none" or stages[1] == "none"
]
# Every tail, and every count of vectors in a tile for 2 to 16 lanes.
WIDTHS = sorted({*range(1, 36), *range(39, 280, 8), 48, 64, 100, 128, 256, 257, 1433})


def test_the_reference_knows_every_member():
    stages = {
        fm.VOp: reference.VOPS,
        fm.ROp: reference.ROPS,
        fm.SOp: reference.SOPS,
        fm.MOp: reference.MOPS,
        fm.AOp: reference.AOPS,
    }
    for stage, formulas in stages.items():
        assert {member.name.lower() for member in stage} == set(formulas)


def sixteenths(rows, width, dtype, seed):
    """The first two stages are exact on these, so a pole of the third magnifies no rounding."""
    return (np.random.default_rng(seed).integers(-6, 9, (rows, width)) / 16).astype(dtype)


@each_float
@pytest.mark.parametrize("vop", reference.VOPS)
def test_every_pattern(vop, dtype):
    A = matrix([0, 3, 1, 19], 9)
    patterns = [stages for stages in ALL_PATTERNS if stages[0] == vop]
    for stages, width in zip(patterns, itertools.cycle([1, 3, 16, 21, 37])):
        X, Y = sixteenths(4, width, dtype, 3), sixteenths(9, width, dtype, 4)
        wanted = reference.fusedmm(A, X, Y, stages)
        if dtype == np.float16:
            wanted = np.where(abs(wanted) >= 65520, np.copysign(np.inf, wanted), wanted)
        assert_close(fm.fusedmm(A, X, Y, fm.Pattern(*stages)), wanted, (stages, width))


@each_float
@pytest.mark.parametrize("name", reference.NAMED)
def test_named_patterns(name, dtype):
    A = awkward_matrix()
    X, Y = operands(A, 24, dtype)
    if name == "dot":  # whose score may cancel, and leave a row of one edge only its rounding
        X, Y = (sixteenths(len(each), 24, dtype, 3) for each in (X, Y))
    assert_close(fm.fusedmm(A, X, Y, name), reference.fusedmm(A, X, Y, name))


@each_float
@each_kernel
def test_every_width(kernel, dtype):
    A = small_matrix()
    for width in WIDTHS:
        X, Y = operands(A, width, dtype)
        assert_close(run(kernel, A, X, Y), expected(kernel, A, X, Y), width)


@each_float
@each_kernel
@pytest.mark.parametrize("width", [1, 7, 100])
def test_hubs_and_empty_rows(kernel, dtype, width):
    A = awkward_matrix()
    X, Y = operands(A, width, dtype)
    assert_close(run(kernel, A, X, Y), expected(kernel, A, X, Y), terms=partial_sums(kernel, A))


@each_kernel
def test_features_too_large_for_the_cache(kernel):
    A = matrix([0, 700, 3, 1500, 1], 40_000)
    for width in (20, 130):
        X, Y = operands(A, width)
        assert_close(run(kernel, A, X, Y), expected(kernel, A, X, Y))


@each_kernel
@pytest.mark.parametrize("indptr", [np.int32, np.int64])
@pytest.mark.parametrize("indices", [np.int32, np.int64])
def test_index_types(kernel, indptr, indices):
    A = awkward_matrix()
    A.indptr, A.indices = A.indptr.astype(indptr), A.indices.astype(indices)
    X, Y = operands(A, 9)
    assert_close(run(kernel, A, X, Y), expected(kernel, A, X, Y))


@each_float
@each_reduction
@pytest.mark.parametrize("shape", [(), (5,), (3, 1), (8, 8), (2, 16), (3, 21), (2, 70)], ids=str)
def test_spmm_heads_and_values(shape, reduce, dtype):
    A = matrix([0, 300, 2, 0, 45], 30)
    X = features(30, *shape, dtype=dtype)
    for options in (
        {},
        {"weighted": False},
        {"values": features(A.nnz)},
        {"values": features(A.nnz, *shape[:1])},
        {"values": np.asfortranarray(features(A.nnz, *shape[:1]))},
    ):
        wanted = reference.spmm(A, X, reduce, **options)
        assert_close(fm.spmm(A, X, reduce=reduce, **options), wanted, list(options))


@each_reduction
def test_spmm_heads_on_a_split_row_in_another_edge_order(reduce):
    A = awkward_matrix().tocsc()
    X, values = features(A.shape[1], 4, 4), features(A.nnz, 4)
    assert_close(
        fm.spmm(A, X, reduce=reduce, values=values), reference.spmm(A, X, reduce, values=values)
    )


@each_float
@pytest.mark.parametrize("shape", [(1, 5), (3, 1), (8, 8), (2, 16), (3, 21), (2, 300)], ids=str)
def test_edge_dot_heads(shape, dtype):
    for A in (matrix([0, 300, 2], 30), matrix([0, 300, 2], 30).tocsc()):
        X, Y = features(3, *shape, dtype=dtype), features(30, *shape, dtype=dtype)
        assert_close(fm.edge_dot(A, X, Y), reference.edge_dot(A, X, Y))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("value_type", [*FLOATS, *"?bhilBHIL"], ids=lambda t: np.dtype(t).name)
def test_every_type_of_values(value_type, dtype):
    A = small_matrix()
    X = features(13, 6, dtype=dtype)
    low = 0 if np.dtype(value_type).kind == "u" else -120
    values = np.random.default_rng(0).uniform(low, low + 240, A.nnz).astype(value_type)
    assert_close(fm.spmm(A, X, values=values), reference.spmm(A, X, values=values))


@st.composite
def matrices(draw):
    length = st.one_of(st.integers(0, 5), st.sampled_from([15, 16, 17, 96, 255, 256, 257, 1100]))
    lengths = draw(st.lists(length, max_size=12))
    A = matrix(lengths, draw(st.integers(1, 40)), seed=draw(st.integers(0, 99)))
    if draw(st.booleans()):
        return A
    rows, columns, _ = reference.edges(A)
    order = np.random.default_rng(0).permutation(A.nnz)
    return sp.coo_array((A.data[order], (rows[order], columns[order])), A.shape)


@settings(max_examples=120)
@given(
    matrices(),
    st.sampled_from(list(KERNELS)),
    st.integers(0, 150),
    st.sampled_from(FLOATS),
    st.booleans(),
)
def test_random_calls(A, kernel, width, dtype, planned):
    X, Y = operands(A, width, dtype)
    assert_close(run(kernel, fm.plan(A) if planned else A, X, Y), expected(kernel, A, X, Y))


@settings(max_examples=120)
@given(matrices(), st.sampled_from(ALL_PATTERNS), st.integers(1, 70), st.booleans())
def test_random_patterns(A, stages, width, weighted):
    X, Y = (
        sixteenths(A.shape[0], width, np.float64, 5),
        sixteenths(A.shape[1], width, np.float64, 6),
    )
    assert_close(
        fm.fusedmm(A, X, Y, fm.Pattern(*stages), weighted=weighted),
        reference.fusedmm(A, X, Y, stages, weighted=weighted),
        terms=partial_sums(stages, A),
    )


@pytest.mark.parametrize("name", ["cora", "citeseer", "pubmed", "wang4", "lp_osa_60"])
def test_real_graphs(name, real_graphs):
    A = sp.load_npz(real_graphs / f"{name}.npz")
    X, Y = operands(A, 9)
    for kernel in ("spmm", "sddmm", "sigmoid"):
        assert_close(run(kernel, A, X, Y), expected(kernel, A, X, Y), kernel)
