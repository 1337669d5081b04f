"""Fit the planner's cost model on some families of matrices, and check its choices on others."""

import argparse
import functools
import json
import statistics
from pathlib import Path
from typing import Any

import families
import numpy as np
import scipy.optimize
from plans import forced, only_choice

import fusedmm as fm
from fusedmm._backends.cpu.candidates import CPU
from fusedmm._bench.inputs import random_inputs
from fusedmm._core.timing import Contender
from fusedmm._planning import model
from fusedmm._planning.strategies import PLAIN, Strategy, Work

COSTS = Path(__file__).resolve().parent.parent / "fusedmm" / "_planning" / "costs.py"
HEADER = '"""Nanoseconds for each thing that model.py counts, from benchmarks/fit_model.py."""'
CALLS = {
    "spmm": lambda P, X, Y: fm.spmm(P, Y),
    "sigmoid": lambda P, X, Y: fm.fusedmm(P, X, Y, "sigmoid"),
    "edge_dot": fm.edge_dot,
    "attention": lambda P, X, Y: fm.attention(P, X, Y, Y),
}

Timings = list[dict[str, Any]]


def time_in_turns(calls: dict[Strategy, Any]) -> list[float]:
    """Each turn is scaled to a common pace, which takes out the machine's drift."""
    contenders = [Contender(call) for call in calls.values()]
    for _ in range(5):
        for contender in contenders:
            contender.take_turn()
    seconds = np.array([contender.seconds for contender in contenders])
    paces = np.exp(np.log(seconds).mean(axis=0))
    return list(np.median(seconds / paces, axis=1) * paces.min())


def measure(name: str, A: Any) -> Timings:
    timings = []
    for width in (1, 16, 48, 128):
        inputs = random_inputs(A, width)
        dtype = np.float64 if width == 1 else np.float32
        P, X, Y = fm.plan(inputs.A.astype(dtype)), inputs.X, inputs.Y.astype(dtype, copy=False)
        for kernel, call in list(CALLS.items())[: 1 if width == 1 else None]:
            plain = forced(P, PLAIN)
            call(plain, X, Y)
            work, _ = only_choice(plain)
            strategies = CPU.candidates(work, P._state.structure.features)
            calls = {s: functools.partial(call, forced(P, s), X, Y) for s in strategies}
            found = {"strategies": strategies, "seconds": time_in_turns(calls)}
            timings.append({"matrix": name, "kernel": kernel, "work": work, **found})
    return timings


def fit(timings: Timings, features: dict[str, Any]) -> dict[str, float]:
    """Least squares in relative error, with most weight on each strategy's gain over plain CSR."""
    counts = [
        [
            model.counts(Strategy(*s), Work(*t["work"]), features[t["matrix"]])
            for s in t["strategies"]
        ]
        for t in timings
    ]
    names = sorted({name for case in counts for each in case for name, n in each.items() if n})
    rows, wanted = [], []
    for case, timing in zip(counts, timings, strict=True):
        table = np.array([[each.get(name, 0) for name in names] for each in case])
        table = table / (1e9 * np.array(timing["seconds"]))[:, None]
        rows += [*table / len(table) ** 0.5, *2 * (table[1:] - table[0])]
        wanted += [len(table) ** -0.5] * len(table) + [0] * (len(table) - 1)
    sizes = np.abs(rows).max(axis=0)
    costs = scipy.optimize.nnls(rows / sizes, np.array(wanted), maxiter=10_000)[0] / sizes
    return {name: float(f"{cost:.3g}") for name, cost in zip(names, costs, strict=True) if cost}


def report(label: str, timings: Timings, features: dict[str, Any]) -> None:
    losses, gains = {}, {}
    for timing in timings:
        work, case = Work(*timing["work"]), "{matrix}, {kernel}, {work[1]}".format(**timing)
        seconds = dict(zip(map(tuple, timing["strategies"]), timing["seconds"], strict=True))
        strategies = [Strategy(*each) for each in seconds]
        chosen = seconds[model.cheapest(strategies, work, features[timing["matrix"]])]
        losses[case], gains[case] = chosen / min(seconds.values()), seconds[PLAIN] / chosen
    for name, ratios, worst in (("time over the best", losses, max), ("gain", gains, min)):
        case, mean = worst(ratios, key=ratios.get), statistics.geometric_mean(ratios.values())
        print(f"{label}, {len(ratios)} cases: {name} {mean:.3f}, worst {ratios[case]:.2f} ({case})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", type=Path, help="a JSON file; what it lacks is measured")
    path = parser.parse_args().timings
    matrices = {name: make() for name, make in (families.FITTED | families.CHECKED).items()}
    timings = json.loads(path.read_text(encoding="utf-8")) if path.exists() else []
    for name in matrices.keys() - {timing["matrix"] for timing in timings}:
        timings += measure(name, matrices[name])
        path.write_text(json.dumps(timings), encoding="utf-8")
    plans = {name: fm.plan(random_inputs(A, 1).A) for name, A in matrices.items()}
    features = {name: P._state.structure.features for name, P in plans.items()}
    fitted = [timing for timing in timings if timing["matrix"] in families.FITTED]
    for group in model.NANOSECONDS:
        own = [timing for timing in fitted if model.cost_group(Work(*timing["work"])) == group]
        model.NANOSECONDS[group] = fit(own, features)
    costs = json.dumps(model.NANOSECONDS, indent=4)
    COSTS.write_text(f"{HEADER}\n\nNANOSECONDS: dict[str, dict[str, float]] = {costs}\n", "utf-8")
    report("fitted", fitted, features)
    report("checked", [timing for timing in timings if timing not in fitted], features)


if __name__ == "__main__":
    main()
