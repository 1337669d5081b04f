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
from fusedmm._io.writing import check_writable, replacing
from fusedmm._tuning.agents import REPLY_TOKENS, Agent, ChatServer, Message
from fusedmm._tuning.tune import tune

from .reading import GRAPH_HELP, add_reading_options, path_or_dash, positive_integer, read

_OPERATIONS = ("spmv", "spmm", "spmm_max", "spgemm", "sddmm", "attention", *NAMED_PATTERNS)
_PICTURES = (".png", ".svg", ".pdf")


def _call(op: str, inputs: Inputs) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Return the function that `op` names, with its arguments after the matrix."""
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


def _inputs(options: argparse.Namespace) -> Inputs:
    """Read the matrix, and draw random features for it."""
    if options.op == "spmv" and options.width not in (None, 1):
        raise ValueError(f"--width is {options.width}; expected 1 for spmv, or --op spmm")
    if options.op == "spgemm" and options.width is not None:
        raise ValueError("--width was given with spgemm, which has no features; expected none")
    A = read(options.file, options, is_graph=False, report=sys.stderr)[0]
    if A.nnz == 0:
        raise ValueError(f"{options.file} has no entries, so there is nothing to tune")
    width = 1 if options.op in ("spmv", "spgemm") else options.width or 128
    check_fits(least_bytes(A, width), {"a matrix": A, "--width": width})
    # The structure stays as it was read, or the cached result would not be found again.
    drawn = random_inputs(A, width)
    A.data = (A.data != 0).astype(options.dtype)
    Y = drawn.Y.astype(options.dtype, copy=False)
    return Inputs(A, Y if drawn.X is drawn.Y else drawn.X.astype(options.dtype, copy=False), Y)


class _Shown(BaseException):
    """Ends a dry run at the first request."""


def _show(messages: list[Message]) -> NoReturn:
    for message in messages:
        print(f"---- {message['role']} ----\n{message['content']}\n")
    raise _Shown


def _agent(options: argparse.Namespace) -> Agent | None:
    """Return the agent that the options ask for, or None."""
    bounds = {
        name: getattr(options, name) for name in ("rounds", "tokens") if getattr(options, name)
    }
    if options.dry_run:
        return Agent(_show)
    if options.model is None:
        if options.base_url or bounds:
            raise ValueError(
                "--base-url, --rounds and --tokens are for a model; expected --model too"
            )
        return None
    logging.basicConfig(format="%(message)s")
    logging.getLogger("fusedmm").setLevel(logging.INFO)
    server = ChatServer(options.model, options.base_url, reply_tokens=options.reply_tokens)
    return Agent(server, **bounds)


def _tune(options: argparse.Namespace) -> None:
    if options.plot is not None:
        if options.plot.suffix.lower() not in _PICTURES:
            raise ValueError(f"--plot is {options.plot}; expected a name in {', '.join(_PICTURES)}")
        if options.op == "spgemm":
            raise ValueError("--plot draws the formats, and spgemm has none; expected another --op")
        check_writable(options.plot, [Path(options.file)])
        require("matplotlib", "--plot", "plot")
    agent, inputs = _agent(options), _inputs(options)
    fn, args, kwargs = _call(options.op, inputs)
    budget = (10.0 if agent is None else 600.0) if options.budget is None else options.budget
    try:
        plan = tune(fn, inputs.A, *args, budget=budget, agent=agent, **kwargs)
    except _Shown:
        print("That is the first request. Later ones add the model's replies and the verifier's.")
        return
    if options.dry_run:
        print("Nothing would be sent:")
    print(plan.explain(), flush=True)
    if options.plot is not None:
        from fusedmm._tuning.chart import draw

        state, limit = state_of(plan), race({"limit": limit_call(inputs)})["limit"]
        work, schedule = report.known_works(state)[0]
        candidates = report.candidates_of(state, work, schedule)
        with replacing(options.plot) as file:
            kind = options.plot.suffix.lower().removeprefix(".")
            draw(file, kind, state.structure.features, str(work), candidates, limit)
        print(f"\nwrote {options.plot}")


def add_command(commands: "argparse._SubParsersAction[Any]") -> None:
    """Add the command ``tune``."""
    parser = commands.add_parser("tune", help="find the fastest format for a matrix")
    parser.add_argument("file", type=path_or_dash, metavar="FILE", help=GRAPH_HELP)
    parser.add_argument(
        "--op",
        choices=_OPERATIONS,
        default="spmm",
        metavar="OP",
        help=f"{', '.join(_OPERATIONS)} (default: spmm)",
    )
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
        "--plot",
        nargs="?",
        type=Path,
        const=Path("tune.png"),
        metavar="PICTURE",
        help="draw the pattern and the candidates, as .png, .svg or .pdf (default: tune.png)",
    )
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
        "--reply-tokens",
        type=positive_integer,
        default=REPLY_TOKENS,
        metavar="N",
        help=f"the longest reply (default: {REPLY_TOKENS})",
    )
    search.add_argument(
        "--dry-run", action="store_true", help="print what would be sent, and send nothing"
    )
    add_reading_options(parser)
    parser.set_defaults(run=_tune)
