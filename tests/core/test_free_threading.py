"""Many Python threads may call at once, with or without the GIL."""

import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same_bits, features, matrix, printed_by

import fusedmm as fm


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="it has a GIL")
def test_no_module_turns_the_gil_on():
    printed = printed_by("""
        import importlib, pkgutil, sys
        from fusedmm import _kernels
        for module in pkgutil.walk_packages(_kernels.__path__, "fusedmm._kernels."):
            if "avx" not in module.name or _kernels.instruction_set in module.name:
                importlib.import_module(module.name)
        print(sys._is_gil_enabled())
    """)
    assert printed.strip() == "False"


def test_threads_share_tables_plans_and_blocks():
    """There are more signatures than a table holds, and results large enough to be kept."""
    A = matrix([3, 0, 9] * 200, 600)
    matrices = A, A.tocsc(), A.astype(np.complex64), fm.plan(A)
    operands = [features(600, width) for width in range(1, 300)]
    start = threading.Barrier(8)

    def calls(X, P):
        yield from (fm.spmm(M, X) for M in (*matrices[:3], P))
        yield fm.spgemm(P, P).sum(axis=1)
        yield fm.aggregate(P, lambda x, y: abs(x - y), fm.rows(X[:, :3]), fm.cols(X[:, :3]))

    alone = fm.plan(A)
    wanted = [list(calls(X, alone)) for X in operands]

    def work(seed):
        start.wait()
        for k in np.random.default_rng(seed).permutation(len(operands)):
            *products, sums, gaps = calls(operands[k], matrices[3])
            for found, known in zip(products, wanted[k], strict=False):
                assert_same_bits(found, known)
            np.testing.assert_allclose(sums, wanted[k][4], atol=1e-4)
            assert_same_bits(gaps, wanted[k][5])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
