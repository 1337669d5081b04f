"""Inputs and comparisons that the tests share."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import reference
import scipy.sparse as sp

import fusedmm as fm
from fusedmm._api.plan import plan_on, state_of
from fusedmm._planning.choosing import Choices

ROOT = Path(__file__).parent.parent
STORED = ROOT / "tests" / "stored"
BFLOAT16 = ml_dtypes.bfloat16
FLOATS = [np.float32, np.float64, np.float16, BFLOAT16]
REDUCTIONS = list(reference.AOPS)

each_float = pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: dtype.__name__)
each_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)
needs_openmp = pytest.mark.skipif(not fm._kernels.driver.HAS_OPENMP, reason="built without OpenMP")
has_long_double = pytest.mark.skipif(np.longdouble().itemsize == 8, reason="it is float64 here")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's signals or files")

# Every kernel behind one signature: ours, and the reference.
KERNELS = {
    "spmm": (lambda A, X, Y, **k: fm.spmm(A, Y, **k), lambda A, X, Y: reference.spmm(A, Y)),
    "spmm_max": (
        lambda A, X, Y, **k: fm.spmm(A, Y, reduce="max", **k),
        lambda A, X, Y: reference.spmm(A, Y, "max"),
    ),
    "edge_dot": (fm.edge_dot, reference.edge_dot),
    "sddmm": (lambda A, X, Y, **k: fm.sddmm(A, X, Y, **k).data, reference.sddmm),
    "attention": (
        lambda A, X, Y, **k: fm.attention(A, X, Y, Y, **k),
        lambda A, X, Y: reference.attention(A, X, Y, Y),
    ),
}
for _name, _stages in {
    "sigmoid": reference.NAMED["sigmoid"],
    "student_t": reference.NAMED["student_t"],
    "scalar_message": ("max", "dot", "tanh", "add_vec", "mean"),
    "vector_message": ("add", "none", "leaky_relu", "mul_col", "min"),
}.items():
    KERNELS[_name] = (
        lambda A, X, Y, stages=_stages, **k: fm.fusedmm(A, X, Y, fm.Pattern(*stages), **k),
        lambda A, X, Y, stages=_stages: reference.fusedmm(A, X, Y, stages),
    )

each_kernel = pytest.mark.parametrize("kernel", KERNELS)
each_kernel_with_out = pytest.mark.parametrize("kernel", [k for k in KERNELS if k != "sddmm"])


def forced(A, choice):
    """A plan that uses this strategy or mapping wherever it applies, with layouts of its own."""
    return plan_on(state_of(fm.plan(A)).with_choices(Choices(forced=choice), is_trial=True))


def chosen(P):
    """For each kind of call that the plan has met."""
    return list(state_of(P).chosen.values())


def run(kernel, *operands, **options):
    return KERNELS[kernel][0](*operands, **options)


def expected(kernel, *operands):
    return KERNELS[kernel][1](*operands)


def matrix(lengths, columns, dtype=np.float32, seed=0):
    """CSR with these row lengths; unsorted, with duplicates and explicit zeros."""
    rng = np.random.default_rng(seed)
    indptr = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    indices = rng.integers(0, max(columns, 1), indptr[-1], dtype=np.int32)
    data = rng.uniform(-1, 1, indptr[-1]).astype(dtype)
    data[5::17] = 0
    return sp.csr_array((data, indices, indptr), (len(lengths), columns))


def whole_numbers(lengths, columns, seed, is_sorted=False, dtype=np.float64):
    """Sums of these are exact, so they cancel and tie."""
    A = matrix(lengths, columns, dtype, seed)
    A.data = np.round(A.data * 2.4)
    if is_sorted:
        A.sum_duplicates()
    return A


def small_matrix(dtype=np.float32):
    return matrix([0, 3, 1, 0, 0, 17, 2, 40, 5, 0], 13, dtype)


def awkward_matrix(dtype=np.float32):
    """Runs of empty rows longer than a block, rows across blocks, and hubs that get split."""
    lengths = [0] * 300 + [1, 255, 256, 257, 0, 16, 1030] + [0, 1, 2, 3] * 150 + [9000, 2, 0]
    return matrix(lengths, 211, dtype)


def features(rows, *shape, dtype=np.float32, seed=1):
    return np.random.default_rng([seed, rows]).uniform(-1, 1, (rows, *shape)).astype(dtype)


def operands(A, width, dtype=np.float32):
    m, n = A.shape
    return features(m, width, dtype=dtype), features(n, width, dtype=dtype, seed=2)


def _row_scales(wanted, terms):
    """Return the magnitude against which the error in each row of `wanted` is measured."""
    sizes = np.where(np.isfinite(wanted), np.abs(wanted), 0)
    within_row = {"axis": tuple(range(1, sizes.ndim)), "keepdims": True}
    scales, largest = sizes.max(initial=0, **within_row), sizes.max(initial=0)
    # A few sums can all cancel by chance, and then say nothing of the size of their terms.
    has_few = np.count_nonzero(sizes, **within_row) < 4
    scales = np.where(has_few, np.maximum(scales, min(largest, 1)), scales)
    return np.maximum(scales, np.minimum(terms, max(largest, 1)))


def assert_close(actual, wanted, note="", terms=0):
    """Allow for arithmetic at the scale of each row, and then one rounding to the result's dtype.

    A sum that cancels keeps the rounding errors of its terms. Where whole rows do, `terms` gives
    the size of what was added up, as one number or as a column with one for each row.
    """
    assert actual.shape == wanted.shape, note
    arithmetic = np.finfo(np.float64 if actual.dtype == np.float64 else np.float32).eps
    stored, found = ml_dtypes.finfo(actual.dtype), reference.exact(actual)
    allowed = 64 * arithmetic * _row_scales(wanted, terms) + float(stored.smallest_subnormal) / 2
    with np.errstate(all="ignore"):  # NumPy 1's isclose takes no array of tolerances
        allowed = allowed + float(stored.eps) / 2 * abs(wanted)
        is_close = np.isfinite(wanted) & (abs(found - wanted) <= allowed)
    np.testing.assert_array_equal(np.where(is_close, wanted, found), wanted, err_msg=str(note))


def partial_sums(kernel, A):
    """Return the usual size of each row's partial sums, if its terms are within ±1 and cancel.

    `kernel` is a key of KERNELS, or the five stages of a pattern.
    """
    if kernel in ("edge_dot", "sddmm", "spmm_max", "vector_message") or kernel[-1] in (
        "max",
        "min",
    ):
        return 0  # they add up no edges
    if kernel in ("attention", "scalar_message") or kernel[-1] == "mean":
        return 1
    return np.sqrt(np.bincount(reference.edges(A)[0], minlength=A.shape[0]))[:, None]


def assert_same_bits(actual, wanted):
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    assert actual.tobytes() == wanted.tobytes()


def python(*arguments, **environment):
    """Run a new interpreter away from the checkout, whose sources could shadow the package."""
    return subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, **environment},
        cwd=tempfile.gettempdir(),
        capture_output=True,
        text=True,
        timeout=120,
    )


def printed_by(code, **environment):
    finished = python("-c", textwrap.dedent(code), **environment)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()
