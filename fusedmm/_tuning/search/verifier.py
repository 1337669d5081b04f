"""Starts a child process for each candidate, and puts its fate into words."""

import contextlib
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fusedmm import _kernels
from fusedmm._core.system import environment_without_secrets
from fusedmm._core.threads import default_threads
from fusedmm._core.timing import Gain

from .contract import Case


class Verdict(NamedTuple):
    fault: str = ""
    seconds: float = 0.0  # of a call
    converting: float = 0.0
    gains: Sequence[Gain] = ()  # over the tuned built-in kernel, and over the rival if there is one


def _death(status: int, stage: str) -> str:
    if status == -signal.SIGALRM:
        return f"It was stopped for taking too long {stage}. Is there an endless loop?"
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"It crashed {stage}: {cause}. Did it write to an input, or go past an array's end?"


class Verifier:
    def __init__(self, case: Case, folder: Path, deadline: float) -> None:
        self.case, self.folder, self.deadline = case, folder, deadline
        with (folder / "case.pickle").open("wb") as file:
            pickle.dump(case, file, pickle.HIGHEST_PROTOCOL)

    def _run_child(self) -> int | None:
        """Run the child process, and return its exit status, or None if the budget ran out."""
        overrides = {
            "FUSEDMM_CACHE_DIR": str(self.folder),  # or every loser would stay in the user's
            "TMPDIR": str(self.folder),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
            "FUSEDMM_ISA": _kernels.instruction_set,
            "OMP_NUM_THREADS": str(default_threads()),
        }
        with (self.folder / "errors.txt").open("wb") as errors:
            child = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.child"],
                cwd=self.folder,
                env=environment_without_secrets() | overrides,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,
            )
        try:
            return child.wait(min(max(self.deadline - time.perf_counter(), 0), 1e6))
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):  # its compiler too
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()

    def __call__(self, code: str, rival: str = "") -> Verdict:
        """Verify the code, and time it in turns with `rival`, which is code that has passed."""
        stage, verdict = self.folder / "stage.txt", self.folder / "verdict.json"
        sources = [self.case.source_around(kernel) for kernel in (code, rival) if kernel]
        (self.folder / "kernels.json").write_text(json.dumps(sources), encoding="ascii")
        for earlier in (stage, verdict):
            earlier.unlink(missing_ok=True)
        status = self._run_child()
        if status is None:
            return Verdict("The budget ran out while it was being verified.")
        if not stage.exists():
            errors = (self.folder / "errors.txt").read_text(encoding="utf-8", errors="replace")
            raise ChildProcessError(
                f"the verifier did not start: {errors.strip()[-300:] or status}"
            )
        if status or not verdict.exists():
            return Verdict(_death(status, stage.read_text(encoding="ascii")))
        reported = Verdict(**json.loads(verdict.read_bytes()))
        without_paths = re.sub(r"(?<![\w)\]/*])/(?:[\w.+-]+/)+", "", reported.fault)
        return reported._replace(
            fault=without_paths, gains=[Gain(*quartiles) for quartiles in reported.gains]
        )
