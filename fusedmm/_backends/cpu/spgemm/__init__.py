"""Launches the product of two sparse matrices on the CPU.

`spgemm` uses a kernel that a model wrote, or else a recorded structure, or else multiplies afresh.
Two DIA matrices are multiplied by their diagonals.

``product``   prepares the operands, allocates the result and runs the passes
``trimming``  drops the entries that take no part in the product
``pruning``   decides how to skip products under a threshold or ``top_k``
``repeats``   records the structure of a product that two plans repeat
"""

import contextlib
from collections.abc import Iterator
from typing import cast

import scipy.sparse

from fusedmm._backends.cpu.candidates import CPU
from fusedmm._core.aliases import Limit
from fusedmm._core.conversion import as_sparse
from fusedmm._core.diagonals import csr_of_diagonals
from fusedmm._core.dtypes import has_kernel
from fusedmm._core.progress import progress_bar
from fusedmm._core.sparse import trusted_csr
from fusedmm._core.stored import Stored
from fusedmm._ops.operation import Job
from fusedmm._ops.spgemm import SpGEMM
from fusedmm._planning.state import PlanState, product_problem

from .product import Product, Report
from .repeats import known_product, repeat

_NO_BAR = contextlib.nullcontext()


def spgemm(job: Job, limit: Limit) -> scipy.sparse.csr_array:
    """Return the product of the job's two sparse matrices."""
    op, A, (B, mask, exclude), dtype = cast(SpGEMM, job.op), job.A, job.operands, job.element
    if isinstance(A, Stored):
        if arrays := csr_of_diagonals(A, B, dtype, limit):
            return trusted_csr(*arrays, (A.shape[0], B.shape[1]))
        A, B = (as_sparse(M.source, limit) for M in (A, B))
    if A.nnz == 0 or B.nnz == 0:
        return scipy.sparse.csr_array((A.shape[0], B.shape[1]), dtype=dtype)
    with _progress_bar(A.shape[0]) if op.shows_progress else _NO_BAR as report:
        if isinstance(A, PlanState) and has_kernel(dtype) and op.is_whole(B, mask, exclude):
            if A.may_be_written and (written := A.written_for(CPU, product_problem(B, dtype), B)):
                product: scipy.sparse.csr_array = written.product(B, limit)
                return product
            if isinstance(B, PlanState) and (known := known_product(op, A, B, limit)):
                return repeat(known, A, B, dtype, limit)
        return Product(op, A, B, mask, exclude, dtype, limit).result(report)


@contextlib.contextmanager
def _progress_bar(rows: int) -> Iterator[Report]:
    shown = 0

    def report(done: int) -> None:
        nonlocal shown
        advance(done - shown)
        shown = done

    with progress_bar(True, rows, "row") as advance:
        yield report
        report(rows)
