"""Put pytest-benchmark's JSON files into the manual and the README.

They replace the figures that they repeat. With no file, the tables, the README's gains and its
chart are made again from results.json.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import backend_tables
import distributed_tables
import embedding_tables
import estimator_tables
import fusing_tables
import job_tables
import planner_tables
import readme
import recipe_tables
import sweep_tables
import tables

ROOT = Path(__file__).resolve().parent.parent
README = ROOT / "README.md"
PAGE = ROOT / "docs" / "performance"


def read_run(path: Path) -> dict[str, Any]:
    """What the manual needs, without the host's name or paths."""
    run = json.loads(
        path.read_text(encoding="utf-8"), parse_float=lambda x: float(f"{float(x):.4g}")
    )
    cases = [case["extra_info"] for case in run["benchmarks"]]
    for case in cases:
        case.pop("paired_ratios", None)
    return {"machine": run["machine_info"]["fusedmm"], "cases": cases}


def figures(case: dict[str, Any]) -> set[tuple[str, str, str]]:
    return {(case["work"], case["case"], peer) for peer in case.get("ratios", [""])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="the main run, then any with more peers")
    runs = [read_run(path) for path in parser.parse_args().runs]
    fresh = {figure for run in runs for case in run["cases"] for figure in figures(case)}
    for run in json.loads((PAGE / "results.json").read_text(encoding="utf-8")):
        if kept := [case for case in run["cases"] if not figures(case) <= fresh]:
            runs.append(run | {"cases": kept})
    for module in (
        tables,
        sweep_tables,
        planner_tables,
        job_tables,
        recipe_tables,
        fusing_tables,
        backend_tables,
        embedding_tables,
        estimator_tables,
        distributed_tables,
    ):
        for name, sections in module.pages(runs).items():
            (PAGE / f"{name}.txt").write_text("\n".join(sections), encoding="utf-8")
    README.write_text(readme.with_gains(README.read_text(encoding="utf-8"), runs), encoding="utf-8")
    readme.draw_chart(runs, PAGE / "peers.svg")
    (PAGE / "results.json").write_text(json.dumps(runs, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
