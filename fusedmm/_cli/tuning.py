"""The ``tune`` command."""

import argparse
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from fusedmm._api import report
from fusedmm._api.aggregation import fusedmm, spmm, spmv
from fusedmm._api.attention import attention
from fusedmm._api.plan import state_of
from fusedmm._api.sampling import sddmm
from fusedmm._api.spgemm import spgemm
from fusedmm._bench.inputs import Inputs, least_bytes, random_inputs
from fusedmm._bench.works import limit_call
from fusedmm._core.extras import require
from fusedmm._core.memory import check_fits
from fusedmm._core.pattern import NAMED_PATTERNS
from fusedmm._core.timing import race
from fusedmm._graphs.files.writing import check_writable, replacing
from fusedmm._tuning.agents import REPLY_TOKENS, Agent, ChatServer, Message
from fusedmm._tuning.tune import tune

from .reading import GRAPH_HELP, add_reading_options, path_or_dash, positive_integer, read

_OPERATIONS = ("spmv", "spmm", "spmm_max", "spgemm", "sddmm", "attention", *NAMED_PATTERNS)
_PICTURES = (".png", ".svg", ".pdf")


def _call(op: str, inputs: Inputs) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    A, X, Y = inputs.A, inputs.X, inputs.Y
    if op == "spgemm":
        return spgemm, (A if A.shape[0] == A.shape[1] else A.T.tocsr(),), {}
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
    if given.op == "spgemm" and given.width is not None:
        raise ValueError("--width was given with spgemm, which has no features; expected none")
    A = read(given.file, given, is_graph=False, report=sys.stderr)[0]
    if A.nnz == 0:
        raise ValueError(f"{given.file} has no entries, so there is nothing to tune")
    width = 1 if given.op in ("spmv", "spgemm") else given.width or 128
    check_fits(least_bytes(A, width), {"a matrix": A, "--width": width})
    # The structure stays as it was read, or the cached result would not be found again.
    drawn = random_inputs(A, width)
    A.data = (A.data != 0).astype(given.dtype)
    Y = drawn.Y.astype(given.dtype, copy=False)
    return Inputs(A, Y if drawn.X is drawn.Y else drawn.X.astype(given.dtype, copy=False), Y)


class _Shown(BaseException):
    """Ends a dry run at the first request."""


def _show(messages: list[Message]) -> NoReturn:
    for message in messages:
        print(f"---- {message['role']} ----\n{message['content']}\n")
    raise _Shown


def _agent(given: argparse.Namespace) -> Agent | None:
    bounds = {name: getattr(given, name) for name in ("rounds", "tokens") if getattr(given, name)}
    if given.dry_run:
        return Agent(_show)
    if given.model is None:
        if given.base_url or bounds:
            raise ValueError(
                "--base-url, --rounds and --tokens are for a model; expected --model too"
            )
        return None
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fusedmm").setLevel(logging.INFO)
    server = ChatServer(given.model, given.base_url, reply_tokens=given.reply_tokens)
    return Agent(server, **bounds)


def _tune(given: argparse.Namespace) -> None:
    if given.plot is not None:
        if given.plot.suffix.lower() not in _PICTURES:
            raise ValueError(f"--plot is {given.plot}; expected a name in {', '.join(_PICTURES)}")
        if given.op == "spgemm":
            raise ValueError("--plot draws the layouts, and spgemm has none; expected another --op")
        check_writable(given.plot, [Path(given.file)])
        require("matplotlib", "--plot", "plot")
    agent, inputs = _agent(given), _inputs(given)
    fn, args, kwargs = _call(given.op, inputs)
    budget = (10.0 if agent is None else 600.0) if given.budget is None else given.budget
    try:
        plan = tune(fn, inputs.A, *args, budget=budget, agent=agent, **kwargs)
    except _Shown:
        print("That is the first request. Later ones add the model's replies and the verifier's.")
        return
    if given.dry_run:
        print("Nothing would be sent:")
    print(plan.explain(), flush=True)
    if given.plot is not None:
        from fusedmm._tuning.chart import draw

        state, limit = state_of(plan), race({"limit": limit_call(inputs)})["limit"]
        work, schedule = report.known_works(state)[0]
        candidates = report.candidates_of(state, work, schedule)
        with replacing(given.plot) as file:
            kind = given.plot.suffix.lower().removeprefix(".")
            draw(file, kind, state.structure.features, str(work), candidates, limit)
        print(f"\nwrote {given.plot}")


def add_command(commands: "argparse._SubParsersAction[Any]") -> None:
    parser = commands.add_parser("tune", help="find the fastest layout for a matrix")
    parser.add_argument("file", type=path_or_dash, metavar="FILE", help=GRAPH_HELP)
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
        "--budget", type=float, metavar="SECONDS", help="(default: 10, or 600 with a model)"
    )
    parser.add_argument(
        "--plot", nargs="?", type=Path, const=Path("tune.png"), metavar="PICTURE",
        help="draw the pattern and the candidates, as .png, .svg or .pdf (default: tune.png)",
    )  # fmt: skip
    search = parser.add_argument_group(
        "kernel search", "A model writes kernels, which run on this machine with your rights."
    )
    search.add_argument("--model", metavar="NAME", help="its key, if any, is OPENAI_API_KEY's")
    search.add_argument(
        "--base-url", metavar="URL", help="an OpenAI-compatible server (default: OpenAI's)"
    )
    search.add_argument(
        "--rounds", type=positive_integer, metavar="N", help=f"(default: {Agent.rounds})"
    )
    search.add_argument(
        "--tokens", type=positive_integer, metavar="N", help=f"(default: {Agent.tokens})"
    )
    search.add_argument(
        "--reply-tokens", type=positive_integer, default=REPLY_TOKENS, metavar="N",
        help=f"the longest reply (default: {REPLY_TOKENS})",
    )  # fmt: skip
    search.add_argument(
        "--dry-run", action="store_true", help="print what would be sent, and send nothing"
    )
    add_reading_options(parser)
    parser.set_defaults(run=_tune)
