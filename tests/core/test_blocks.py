"""A loop of calls reuses the memory of its dropped results, and of no others."""

import tracemalloc

import numpy as np
import pytest
from support import assert_same_bits, features, matrix

import fusedmm as fm
from fusedmm._kernels import driver

BYTE = np.dtype(np.uint8)


def test_what_is_kept_is_bounded_and_gives_way_to_a_new_size():
    tracemalloc.start()
    try:
        held = [driver.empty((60 * 2**20,), BYTE) for _ in range(9)]
        del held
        assert 60 * 2**20 <= tracemalloc.get_traced_memory()[0] <= 2**28 + 2**16
        driver.empty((299 * 2**20,), BYTE)
        assert tracemalloc.get_traced_memory()[0] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("keep", [lambda Z: Z, lambda Z: Z[5:].T, memoryview])
def test_a_result_that_is_still_held_is_not_written_over(keep):
    A, X = matrix([3] * 4000, 50), features(50, 64)
    held = [keep(fm.spmm(A, X * k)) for k in range(12)]
    for k, result in enumerate(held):
        assert_same_bits(np.asarray(result), np.asarray(keep(fm.spmm(A, X * k))))


def test_results_of_passing_sizes_are_given_back():
    A = matrix([3] * 3001, 50)
    tracemalloc.start()
    sizes = [fm.spmm(A, features(50, width)).nbytes for width in (101, 103, 107)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < min(sizes)


def test_a_loop_takes_no_new_memory():
    A, X = matrix([3] * 3001, 50), features(50, 109)
    for _ in range(2):
        size = fm.spmm(A, X).nbytes
    tracemalloc.start()
    fm.spmm(A, X)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size / 2
