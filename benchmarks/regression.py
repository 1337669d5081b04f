"""Save a baseline of the kernels' speed, or fail if they have become slower than it.

Times drift between runs, so each case is measured in multiples of a yardstick's time, taken in
alternate turns of the same run. A kernel's yardstick is the limit loop, and a whole job's is SciPy.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
TRACKED = HERE / "test_tracked.py"
TOLERANCE = 1.25
RETRIES = 2  # noise passes; a real slowdown shows every time


def measure(path: Path, names: Sequence[str] = ()) -> Any:
    tests = [f"{TRACKED}::{name}" for name in names] or [str(TRACKED)]
    options = ["-q", "--benchmark-quiet", f"--benchmark-json={path}"]
    # Away from the checkout's root, whose sources could shadow the installed package.
    subprocess.run([sys.executable, "-m", "pytest", *options, *tests], check=True, cwd=HERE)
    return json.loads(path.read_text(encoding="utf-8"))


def yardsticks_taken(run: Any) -> dict[str, float]:
    """Each case's time over its yardstick's."""
    return {
        case["name"]: 1 / ratio
        for case in run["benchmarks"]
        for ratio in case["extra_info"]["paired_ratios"].values()
    }


def machine(run: Any) -> list[object]:
    return [run["machine_info"]["fusedmm"][key] for key in ("cpu", "instruction_set", "threads")]


def compare(baseline: Any, scratch: Path) -> bool:
    run = measure(scratch)
    if machine(run) != machine(baseline):
        sys.exit(f"the baseline is from {machine(baseline)}, but this is {machine(run)}: save anew")
    before, now = yardsticks_taken(baseline), yardsticks_taken(run)

    def slower() -> list[str]:
        return [name for name in now if name in before and now[name] > TOLERANCE * before[name]]

    for _ in range(RETRIES):
        if slower():
            for name, taken in yardsticks_taken(measure(scratch, slower())).items():
                now[name] = min(now[name], taken)

    print(f"\n{'time over the yardstick':<52}{'baseline':>9}{'now':>7}{'change':>8}")
    for name, taken in now.items():
        if name in before:
            change = taken / before[name] - 1
            verdict = "  SLOWER" if name in slower() else ""
            print(f"{name:<52}{before[name]:9.2f}{taken:7.2f}{change:+8.0%}{verdict}")
        else:
            print(f"{name:<52}{'none':>9}{taken:7.2f}")
    return not slower()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["save", "compare"])
    parser.add_argument("--baseline", type=Path, default=HERE.parent / ".benchmarks/baseline.json")
    arguments = parser.parse_args()
    if arguments.action == "compare" and not arguments.baseline.is_file():
        sys.exit(f"there is no baseline at {arguments.baseline}: run 'save' first")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, "run.json")
        if arguments.action == "save":
            arguments.baseline.parent.mkdir(parents=True, exist_ok=True)
            arguments.baseline.write_text(json.dumps(measure(scratch)), encoding="utf-8")
            print(f"saved {arguments.baseline}")
        elif not compare(json.loads(arguments.baseline.read_text(encoding="utf-8")), scratch):
            sys.exit(f"slower than the baseline by more than {TOLERANCE - 1:.0%}")


if __name__ == "__main__":
    main()
