"""The ``tune`` command."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._aggregation import fusedmm, spmm, spmv
from .._attention import attention
from .._bench.inputs import Inputs, random_inputs
from .._bench.works import limit_call
from .._extras import require
from .._graphs.files import check_writable, replacing
from .._pattern import NAMED_PATTERNS
from .._planner import report
from .._sampling import sddmm
from .._timing import race
from .._tune import tune
from .._typing import Array
from .reading import add_reading_options, positive_integer, read

_OPERATIONS = ("spmv", "spmm", "spmm_max", "sddmm", "attention", *NAMED_PATTERNS)
_PICTURES = (".png", ".svg", ".pdf")


def _call(
    op: str, X: Array, Y: Array
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    calls: dict[str, tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]] = {
        "spmv": (spmv, (Y[:, 0],), {}),
        "spmm": (spmm, (Y,), {}),
        "spmm_max": (spmm, (Y,), {"reduce": "max"}),
        "sddmm": (sddmm, (X, Y), {}),
        "attention": (attention, (X, Y, Y), {}),
    }
    return calls.get(op, (fusedmm, (X, Y, op), {}))


def _inputs(given: argparse.Namespace) -> Inputs:
    if given.op == "spmv" and given.width not in (None, 1):
        raise ValueError(f"--width is {given.width}; expected 1 for spmv, or --op spmm")
    A = read(given.file, given, is_graph=False)[0]
    if A.nnz == 0:
        raise ValueError(f"{given.file} has no entries, so there is nothing to tune")
    # The structure stays as it was read, or the cached result would not be found again.
    drawn = random_inputs(A, 1 if given.op == "spmv" else given.width or 128)
    A.data = (A.data != 0).astype(given.dtype)
    Y = drawn.Y.astype(given.dtype, copy=False)
    return Inputs(A, Y if drawn.X is drawn.Y else drawn.X.astype(given.dtype, copy=False), Y)


def _tune(given: argparse.Namespace) -> None:
    if given.plot is not None:
        if given.plot.suffix.lower() not in _PICTURES:
            raise ValueError(f"--plot is {given.plot}; expected a name in {', '.join(_PICTURES)}")
        check_writable(given.plot, [given.file])
        require("matplotlib", "--plot", "plot")
    inputs = _inputs(given)
    fn, args, kwargs = _call(given.op, inputs.X, inputs.Y)
    plan = tune(fn, inputs.A, *args, budget=given.budget, **kwargs)
    print(plan.explain(), flush=True)
    if given.plot is not None:
        from .._planner.chart import draw

        planner, limit = plan._planner, race({"limit": limit_call(inputs)})["limit"]
        work, schedule = report.known_works(planner)[0]
        candidates = report.candidates_of(planner, work, schedule)
        with replacing(given.plot) as file:
            kind = given.plot.suffix.lower().removeprefix(".")
            draw(file, kind, planner.structure.features, str(work), candidates, limit)
        print(f"\nwrote {given.plot}")


def add_command(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser("tune", help="find the fastest layout for a matrix")
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="an edge list, Matrix Market or SciPy .npz file"
    )
    parser.add_argument(
        "--op", choices=_OPERATIONS, default="spmm", metavar="OP",
        help=f"{', '.join(_OPERATIONS)} (default: spmm)",
    )  # fmt: skip
    parser.add_argument(
        "--width", type=positive_integer, metavar="D", help="features per vertex (default: 128)"
    )
    parser.add_argument(
        "--dtype", choices=("float32", "float64"), default="float32", help="(default: float32)"
    )
    parser.add_argument(
        "--budget", type=float, default=10.0, metavar="SECONDS", help="(default: 10)"
    )
    parser.add_argument(
        "--plot", nargs="?", type=Path, const=Path("tune.png"), metavar="PICTURE",
        help="draw the pattern and the candidates, as .png, .svg or .pdf (default: tune.png)",
    )  # fmt: skip
    add_reading_options(parser)
    parser.set_defaults(run=_tune)
