"""No access outside an operand. Each one lies against a protected page, so a slip crashes."""

import ctypes
import mmap

import numpy as np
import pytest
import reference
from support import (
    assert_close,
    awkward_matrix,
    each_float,
    each_kernel,
    expected,
    features,
    matrix,
    operands,
    run,
)

import fusedmm as fm

pytestmark = pytest.mark.usefixtures("isa")
each_side = pytest.mark.parametrize("side", ["start", "end"])

_libc = ctypes.CDLL(None, use_errno=True)


def guarded(array, side):
    """A copy whose first or last byte borders on a page that cannot be touched."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for guard in (0, page + room):
        address = ctypes.c_void_p(memory.ctypes.data + guard)
        assert _libc.mprotect(address, ctypes.c_size_t(page), 0) == 0, ctypes.get_errno()
    start = page if side == "start" else page + room - array.nbytes
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def guarded_matrix(edges, side, index_type=np.int32):
    A = matrix([2, 0, edges], 4)
    A.indices[[0, 1, -1]] = 0, 3, 3
    A.indptr = guarded(A.indptr.astype(index_type), side)
    A.indices = guarded(A.indices.astype(index_type), side)
    A.data = guarded(A.data, side)
    return A


@each_side
@each_float
@each_kernel
def test_every_tail_width(kernel, dtype, side):
    for width in [*range(1, 35), 65, 127, 129, 257, 271]:
        A = guarded_matrix(width, side, np.int64 if width % 3 == 0 else np.int32)
        X, Y = (guarded(operand, side) for operand in operands(A, width, dtype))
        wanted = expected(kernel, A, X, Y)
        options = {} if kernel == "sddmm" else {"out": guarded(np.zeros(wanted.shape, dtype), side)}
        assert_close(run(kernel, A, X, Y, **options), wanted, width)


@each_side
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("lengths", [[0] * 3 + [5] * 40, [0, 30, 11, 25, 0]], ids=["alike", "not"])
def test_a_step_past_the_end_of_a_row(lengths, dtype, side):
    for last in range(10):
        A = matrix([*lengths, last], 4, dtype)
        A.indices, A.data = guarded(A.indices, side), guarded(A.data, side)
        for width in (1, 2, 3, 5, 9):
            X = guarded(features(4, width, dtype=dtype), side)
            out = guarded(np.zeros((A.shape[0], width), dtype), side)
            np.testing.assert_allclose(fm.spmm(A, X, out=out), A @ X, atol=1e-5)


@each_side
@each_float
def test_heads_at_every_tail_width(dtype, side):
    A = guarded_matrix(5, side)
    for width in range(1, 35):
        X, Y = (guarded(features(rows, 3, width, dtype=dtype), side) for rows in A.shape)
        values = guarded(features(A.nnz, 3, dtype=dtype), side)
        out = guarded(np.zeros_like(X), side)
        assert_close(fm.spmm(A, Y, values=values, out=out), reference.spmm(A, Y, values=values))
        assert_close(fm.edge_dot(A, X, Y, out=values), reference.edge_dot(A, X, Y))


@each_side
@each_float
def test_attention_with_any_number_of_heads(dtype, side):
    A = guarded_matrix(5, side)
    for heads, width in zip(range(1, 20), [8, 4, 16, 3, 2, 21, 1] * 3, strict=False):
        Q, K = (guarded(features(rows, heads, width, dtype=dtype), side) for rows in A.shape)
        q, k = guarded(Q[..., 0], side), guarded(K[..., 0], side)
        bias = guarded(features(A.nnz, heads, dtype=dtype), side)
        out, weights = guarded(np.zeros_like(Q), side), guarded(np.zeros_like(bias), side)
        assert_close(fm.edge_softmax(A, bias, out=weights), reference.edge_softmax(A, bias))
        assert_close(fm.attention(A, Q, K, K, out=out), reference.attention(A, Q, K, K))
        for arrays, options in [((q, k, K), {"bias": bias}), ((Q, K, K), {"att": K[-1]})]:
            wanted = reference.additive_attention(A, *arrays, **options)
            assert_close(fm.additive_attention(A, *arrays, **options, out=out), wanted)


@each_side
@each_float
def test_split_rows_and_aligned_copies(dtype, side):
    A = guarded_matrix(9000, side)
    for width in (1, 3, 17, 33):
        Y = guarded(features(4, width, dtype=dtype), side)
        out = guarded(np.zeros((3, width), dtype), side)
        assert_close(fm.spmm(A, Y, out=out), reference.spmm(A, Y))


@each_side
def test_an_operand_that_is_not_read_is_not_touched(side):
    A = matrix([3] * 2000, 2)
    Y = guarded(features(2, 20), side)
    stages = ("col", "sqnorm", "tanh", "add_vec", "sum")
    wanted = reference.fusedmm(A, np.zeros((2000, 20)), Y, stages)
    # With two columns, a row's weights can cancel in all its features at once.
    assert_close(fm.fusedmm(A, None, Y, fm.Pattern(*stages)), wanted, terms=1)
    stages = ("row", *stages[1:])
    wanted = reference.fusedmm(A.T, Y, np.zeros((2000, 20)), stages)
    assert_close(fm.fusedmm(A.T, Y, np.zeros((2000, 20), bool), fm.Pattern(*stages)), wanted)


@each_kernel
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_one_broken_entry_anywhere_is_refused(kernel, index_type):
    rng = np.random.default_rng(0)
    sound = awkward_matrix()
    X, Y = (guarded(operand, "end") for operand in operands(sound, 5))
    limits = np.iinfo(index_type)
    for _ in range(12):
        for name, too_high in (("indices", sound.shape[1]), ("indptr", sound.nnz + 1)):
            for bad in (-1, too_high, limits.max, limits.min, limits.max // 2 + 1):
                A = sound.copy()
                broken = guarded(getattr(A, name).astype(index_type), "end")
                broken[rng.integers(len(broken))] = bad
                setattr(A, name, broken)
                with pytest.raises(ValueError, match=r"A\.indptr|A has column index"):
                    run(kernel, A, X, Y)
