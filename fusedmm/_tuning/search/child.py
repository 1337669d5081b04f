"""The process in which one candidate is compiled, checked and timed, under limits.

It runs in the verifier's folder: it reads the case and the kernel, notes each stage as it begins,
and writes a verdict if it lives that long.
"""

import contextlib
import functools
import importlib
import json
import pickle
import re
import resource
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from fusedmm._api.aggregation import fusedmm
from fusedmm._api.plan import Plan, plan_on
from fusedmm._api.spgemm import spgemm
from fusedmm._backends.cpu.codegen.compiler import CompilerError
from fusedmm._backends.cpu.written import aligned, library_of, matrix_arrays
from fusedmm._backends.lookup import backend_for
from fusedmm._core.aliases import Array
from fusedmm._core.timing import Gain, gains_over
from fusedmm._kernels import driver

from .checks import Judge, Operands
from .contract import Case
from .guard_pages import GpuGuardedKernel, GuardedKernel, Place
from .verifier import Verdict

_COMPILING_SECONDS = 60
_TURNS = 9


def _float_mode() -> bytes:
    """Return sums that show how this thread rounds, and whether it keeps subnormals."""
    return bytes(np.array([1, 1, -1, 5e-324]) + np.array([1e-30, -1e-30, 1e-30, 5e-324]))


@contextlib.contextmanager
def _stage(name: str, seconds: float) -> Iterator[None]:
    """Record which stage is running, and end the process if it takes over `seconds`.

    The alarm's default action ends the process even inside C.
    """
    Path("stage.txt").write_text(name, encoding="ascii")
    signal.setitimer(signal.ITIMER_REAL, seconds)
    before = _float_mode()
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    if _float_mode() != before:
        raise ArithmeticError(f"It changes the rounding mode, or flushes subnormals, {name}.")


def _limit_resources(operand_bytes: int) -> None:
    status = Path("/proc/self/status").read_text(encoding="utf-8", errors="replace")
    used = 1024 * int(re.findall(r"VmData:\s*(\d+)", status)[0])
    limits = {
        resource.RLIMIT_DATA: used + 2**32 + 64 * operand_bytes,
        resource.RLIMIT_FSIZE: 2**28,
        resource.RLIMIT_CORE: 0,
    }
    for kind, wanted in limits.items():
        earlier = resource.getrlimit(kind)[0]
        most = wanted if earlier == resource.RLIM_INFINITY else min(wanted, earlier)
        resource.setrlimit(kind, (most, most))


class _Examination:
    def __init__(self, case: Case, source: str) -> None:
        self.case, self.source, self.judge = case, source, Judge(case)
        self.placed: Callable[[Array], Any] = np.asarray
        if case.gpu is not None:
            from fusedmm._backends.cuda import device

            device.cupy.cuda.Device(case.gpu).use()
            self.placed = device.cupy.asarray
        self.backend = backend_for([self.placed(np.zeros(1))])
        self.arrays = matrix_arrays(case.A, case.B, case.problem)
        operands = self.judge.operands(self.judge.values())
        call = self._call(case.plan, operands._replace(Y=self.placed(operands.Y)))
        self.built_in_seconds = min(_seconds_of(call), _seconds_of(call))
        size = np.prod(self.judge.shape) * operands.Y.itemsize
        _limit_resources(int(size + sum(array.nbytes for array in (*self.arrays, *operands))))

    def _allowance(self, calls: int) -> float:
        """Return the seconds allowed for calls that may be 100 times as slow, on one thread."""
        seconds = 2 + 1000 * calls * self.built_in_seconds
        return seconds if self.case.gpu is None else seconds + 10

    def _guarded(self, values: Array, place: Place = "end") -> GuardedKernel:
        """Run the candidate's conversion on these values, between guard pages."""
        with _stage("in convert", 8 + self._allowance(1)):
            kind = GuardedKernel if self.case.gpu is None else GpuGuardedKernel
            return kind(self.source, [values, *self.arrays[1:]], place)

    def _run(self, kernel: GuardedKernel, operands: Operands, threads: int) -> Array:
        hint = " with X and Y off any alignment" if kernel.place == "misaligned" else ""
        with _stage(f"in the kernel{hint}", self._allowance(1)):
            return kernel.run(operands.X, operands.Y, self.judge.shape, threads)

    def check(self) -> float:
        """Check the candidate on every kind of operand, and return its seconds to convert."""
        with _stage("in the compiler", _COMPILING_SECONDS):
            library_of(self.source, self.case.dtype)
        judge, values, start = self.judge, self.judge.values(), time.perf_counter()
        kernel = self._guarded(values)
        converting = time.perf_counter() - start
        for threads, occasion in (
            (1, "On random operands"),
            (3, "In a second call, with new ones"),
        ):
            operands = judge.operands(values)
            actual = self._run(kernel, operands, threads)
            judge.check(operands, actual, occasion)
        repeats: list[tuple[Place, int]] = [("start", 8), ("misaligned", 1)]
        for place, threads in repeats:
            if (
                self._run(self._guarded(values, place), operands, threads).tobytes()
                != actual.tobytes()
            ):
                raise ArithmeticError("The bits change with the threads, or with Y's alignment.")
        for occasion, operands in judge.hard_cases(values):
            converted = kernel if operands.values is values else self._guarded(operands.values)
            judge.check(operands, self._run(converted, operands, 2), occasion)
        return converting

    def _call(self, plan: Plan, operands: Operands) -> Callable[[], Any]:
        """Bind the public function to this plan and these operands. Y is on its device already."""
        problem, other = self.case.problem, self.case.B
        if problem.pattern is not None:
            X = operands.Y if operands.X.shape == operands.Y.shape else self.placed(operands.X)
            return functools.partial(
                fusedmm, plan, X, operands.Y, problem.pattern, weighted=problem.is_weighted
            )
        assert other is not None
        kind: Any = scipy.sparse.csr_array
        if self.case.gpu is not None:
            kind = importlib.import_module("cupyx.scipy.sparse").csr_matrix
        places = map(self.placed, (other.indices, other.indptr))
        B = kind((operands.Y, *places), shape=other.shape)
        B.data = operands.Y  # the constructor may have copied it
        return functools.partial(spgemm, plan, B)

    def race(self, rivals: Sequence[str]) -> tuple[float, list[Gain]]:
        """Return the candidate's seconds, and its gains over the built-in kernel and the rivals.

        Y changes before each call, so that no result can be reused.
        """
        case, judge = self.case, self.judge
        operands = judge.operands(case.A.data_by_row())
        shifted = aligned(operands.Y.shape, operands.Y.dtype, case.offset)
        shifted[...] = operands.Y
        operands = operands._replace(Y=self.placed(shifted))
        plans = [plan_on(case.with_kernel(case.A, source)) for source in (self.source, *rivals)]
        calls = [self._call(plan, operands) for plan in (plans[0], case.plan, *plans[1:])]
        flat = operands.Y.reshape(-1)
        steps = iter(range(0, 2**62, 7919))

        def changing(call: Callable[[], Any]) -> Any:
            step = next(steps)
            flat[step % len(flat)] = step % 997 / 9970
            return call()

        with _stage("while it was timed", 20 + self._allowance(4 * _TURNS)):
            for call in calls:
                call()  # converts, which a timer would take for a slow call
            ours, *others = (self.backend.timer(functools.partial(changing, c)) for c in calls)
            gains, last = gains_over(ours, others, _TURNS), changing(calls[0])
        results: list[Any] = [operands.Y, last]
        Y, actual = (array if case.gpu is None else array.get() for array in results)
        actual = actual if case.other is None else judge.in_pattern(actual)
        X = Y if operands.X.shape == Y.shape else operands.X
        judge.check(Operands(operands.values, X, Y), actual, "After many calls")
        return ours.median, gains


def _seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _verdict_on(trial: _Examination, rivals: Sequence[str]) -> Verdict:
    try:
        driver.adapt_threads(False)  # or a race might never show
        converting = trial.check()
        driver.adapt_threads(True)
        seconds, gains = trial.race(rivals)
        return Verdict("", seconds, converting, gains)
    except CompilerError as error:
        hint = "It has a global or static variable. " if "discarded section" in str(error) else ""
        return Verdict(f"{hint}It does not compile. {error}")
    except ArithmeticError as error:
        return Verdict(str(error))
    except Exception as error:  # NVRTC's and the GPU's errors, memory, or a broken contract
        return Verdict(f"It failed: {type(error).__name__}: {error}"[:1500])


def main() -> None:
    case = pickle.loads(Path("case.pickle").read_bytes())
    source, *rivals = json.loads(Path("kernels.json").read_bytes())
    verdict = _verdict_on(_Examination(case, source), rivals)
    Path("verdict.json").write_text(json.dumps(verdict._asdict()), encoding="ascii")


if __name__ == "__main__":
    main()
