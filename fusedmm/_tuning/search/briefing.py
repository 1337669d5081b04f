"""What the agent is told at the start. Of the matrix, it holds only statistics."""

from collections.abc import Iterator

import numpy as np

from fusedmm._api import report
from fusedmm._core import system
from fusedmm._core.aliases import Array
from fusedmm._core.threads import default_threads
from fusedmm._planning.features import Features

from .contract import Case
from .example import example_for

MOST_PLANS = 3
_SAMPLED_EDGES = 2**20

_DENSE = """\
X is ROWS x WIDTH, Y is COLUMNS x WIDTH and Z is ROWS x WIDTH, all row-major. X may be Y, and is \
valid only if the example reads it. A row with no edges gives 0."""
_SPARSE = """\
The work is A @ B, and both structures are fixed. Y holds B's values in the order of b_indices. Z \
takes the result's values in the order of c_indices."""
_ON_CPU = """\
- Write C11 with GNU extensions. A pool of threads runs each phase's tasks in any order, so use no \
OpenMP, threads or atomics. Give each thread many tasks, of 10 to 100 microseconds each.
- state, Z, shared and scratch start on 64 bytes. X and Y may start anywhere.
- You have math.h, stdlib.h, string.h and the instruction set's intrinsics. fm_vec is a GNU vector \
of FM_LANES reals, with fm_load(p), fm_store(p, v), fm_load_first(p, n), fm_store_first(p, v, n), \
fm_splat(a), fm_fma(a, b, c), fm_max(a, b), fm_exp(v), fm_tanh(v), fm_sigmoid_of_minus(v), \
fm_prefetch(p), and fm_totals(vs), whose lane k is the sum of vs[k]."""
_ON_GPU = """\
- The part under HOST_PART is C for the host; state is then copied to the GPU, so it may hold \
offsets but no pointers. The rest is CUDA C++ for NVRTC, with no headers.
- A task is a block of THREADS threads. There is no scratch: declare __shared__ memory.
- Every array starts on 16 bytes."""
_RULES = """\
- convert runs once and is not timed. It may use malloc. Its state may take 8 times the bytes of \
fm_matrix's arrays, and is read-only afterwards. Keep nothing in global or static variables.
- The structure is always this one, and you may rely on all its properties. X and Y change from \
call to call. A's values are fixed between one convert and the next, so convert may copy them into \
state, in any order.
- The values, X and Y may have any magnitude, or hold zeros, infinities and NaN, which must spread \
as in the example. Padding must not turn an infinity into NaN.
- Z, shared and scratch start as garbage. Write all of Z, and touch nothing outside any array.
- Keep the precision of real, and the floating-point mode. The order of a sum is yours, but must \
be the same in every call."""


def _contract(case: Case) -> str:
    return (
        "You write a sparse kernel for one matrix on one machine. It must beat a tuned library by "
        "5%. A verifier compiles, checks and times each kernel, and tells you the outcome. It "
        "gives the median of several turns, and in brackets their quartiles.\n\n"
        f"These declarations come before your code:\n\n```c\n{case.declarations()}```\n\n"
        f"{_SPARSE if case.other else _DENSE}\n\n"
        f"{_ON_CPU if case.gpu is None else _ON_GPU}\n{_RULES}\n\n"
        f"This example is correct, and slow:\n\n```c\n{example_for(case)}```"
    )


def _commonest(numbers: Array, most: int) -> str:
    distinct, counts = np.unique(numbers, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:most]
    shares = ", ".join(f"{distinct[k]} ({counts[k] / len(numbers):.1%})" for k in order)
    return f"{shares}; {len(distinct):,} different in all"


def _statistics(F: Features) -> Iterator[str]:
    edges = np.arange(0, F.edges, F.edges // _SAMPLED_EDGES | 1)
    offsets = F.indices[edges] - (np.searchsorted(F.indptr, edges, "right") - 1)
    sampled = " (sampled)" if len(edges) < F.edges else ""
    yield f"commonest row lengths: {_commonest(F.lengths, 8)}"
    yield f"commonest diagonals, as column - row{sampled}: {_commonest(offsets, 12)}"
    runs = np.diff(np.flatnonzero(np.r_[F.repeats[: F.rows] == 0, True]))
    yield f"commonest runs of rows with the same columns: {_commonest(runs, 6)}"
    uses = np.cumsum(np.sort(np.bincount(F.indices))[::-1]) / F.edges
    counts = [count for count in (64, 1024, 16384, 262144) if count < len(uses)]
    if shares := ", ".join(f"{count:,} have {uses[count - 1]:.1%}" for count in counts):
        yield f"of the edges, the most used columns: {shares}"
    yield f"columns within a row are {'sorted' if F.is_sorted else 'in any order, and may repeat'}"


def first_messages(
    case: Case, explanation: str, built_in: float, limit: float, results: int
) -> list[dict[str, str]]:
    """Return the messages that state the contract and the case, and ask for plans."""
    facts = list(_statistics(case.A.structure.features))
    if case.B is not None:
        facts += (f"B's {line}" for line in _statistics(case.B.structure.features))
    facts.append(f"Z has {results:,} elements")
    if not case.problem.is_weighted:
        facts.append("A's values are always 1, so you need not read them")
    machine = "48 KB of shared memory in a block"
    if case.gpu is None:
        machine = f"{default_threads()} threads, {case.target.vector_bytes}-byte vectors"
        for level, size in sorted(system.cache_bytes().items()):
            machine += f", L{level} data cache of {size // 1024:,} KB"
        facts.append(f"Y is timed where the user's lies: {case.offset} bytes into a cache line")
    situation = (
        f"The work is {case.problem}, on {case.hardware}; {machine}.\n\n"
        + "\n".join([*facts, explanation])
        + f"\n\nThe library takes {report.milliseconds(built_in)}. The limit, a loop that only "
        f"reads the bytes of the values, operands and result, is {report.milliseconds(limit)}.\n\n"
        f"Propose up to {MOST_PLANS} different plans, numbered from 1. Give each one's layout, "
        "schedule and mapping to threads and lanes in a few sentences. Write no code yet."
    )
    return [{"role": "system", "content": _contract(case)}, {"role": "user", "content": situation}]
