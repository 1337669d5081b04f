"""The ``fusedmm`` command. This file has its parser, and ``info``, ``demo`` and ``bench``.

``graphs``   the commands ``embed`` and ``layout``
``tuning``   the command ``tune``
``reading``  the options that say how to read a graph's file
"""

import argparse
import io
import os
import platform
import sys
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import scipy
import threadpoolctl

from fusedmm import __version__, _kernels
from fusedmm._bench import report
from fusedmm._bench.inputs import least_bytes, power_law_graph
from fusedmm._bench.peers import installed_peers
from fusedmm._core import system, threads
from fusedmm._core.memory import check_fits

from . import graphs, tuning
from .reading import GRAPH_HELP, add_reading_options, path_or_dash, positive_integer, read


def _threads_line() -> str:
    if not _kernels.driver.HAS_OPENMP:
        return "1 (single-threaded: built without OpenMP)"
    quota = system.cpu_quota()
    return (
        f"{threads.default_threads()} (OpenMP limit {_kernels.driver.openmp_limit()}, "
        f"usable cores {threads.usable_cores()}{f', cgroup quota {quota}' if quota else ''})"
    )


def _info() -> None:
    supported = ", ".join(_kernels.driver.cpu_instruction_sets())
    print(f"fusedmm          {__version__}")
    print(f"instruction set  {_kernels.instruction_set} (this CPU runs {supported})")
    print(f"threads          {_threads_line()}")
    for pool in threadpoolctl.threadpool_info():
        print(
            f"thread pool      {pool['prefix']} ({pool['user_api']}), limit {pool['num_threads']}"
        )
    print(
        f"platform         {platform.machine()}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}, SciPy {scipy.__version__}"
    )


def _bench(options: argparse.Namespace) -> None:
    with threadpoolctl.threadpool_limits(options.threads):
        _compare(options)


def _compare(options: argparse.Namespace) -> None:
    """Print the table of fusedmm's times beside those of the installed peers."""
    path = options.file
    if path is None:
        name, matrix = "a generated power-law graph", power_law_graph(20_000, 150_000, skew=0.6)
    else:
        name, matrix = str(path), read(path, options, is_graph=False)[0]
    if matrix.nnz == 0:
        raise ValueError(f"{name} has no entries, so there is nothing to time")
    widths = options.width or [32, 128]
    check_fits(least_bytes(matrix, max(widths)), {"a matrix": matrix, "--width": max(widths)})
    peers = installed_peers()  # first, as they bring thread pools of their own
    _info()
    rows, columns = matrix.shape
    print(f"matrix           {name}: {rows:,} x {columns:,}, {matrix.nnz:,} edges")
    print("inputs           float32, with random edge values and features\n")
    for line in report.table_lines(matrix, widths, peers):
        print(line, flush=True)
    print(f"\n{report.LEGEND}")
    if not {"MKL", "PyTorch"} <= peers.keys():
        print("To compare with MKL and PyTorch too, install the extra: fusedmm[peers].")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fusedmm", description="Fused sparse kernels.")
    parser.add_argument("--version", action="version", version=f"fusedmm {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, dest="command")

    info = commands.add_parser("info", help="print the version, instruction set and threads")
    info.set_defaults(run=lambda _: _info())

    demo = commands.add_parser("demo", help="time the kernels on a generated graph")
    demo.set_defaults(run=_bench, file=None, width=[64], threads=None)

    bench = commands.add_parser("bench", help="time the kernels beside the installed peers")
    bench.add_argument(
        "file",
        nargs="?",
        type=path_or_dash,
        metavar="FILE",
        help=f"{GRAPH_HELP} (default: a generated graph)",
    )
    bench.add_argument(
        "--width",
        type=positive_integer,
        action="append",
        metavar="D",
        help="features per vertex; may be repeated (default: 32 and 128)",
    )
    bench.add_argument(
        "--threads",
        type=positive_integer,
        metavar="N",
        help="the limit for every thread pool, the peers' too (default: each one's own)",
    )
    add_reading_options(bench)
    bench.set_defaults(run=_bench)

    graphs.add_commands(commands)
    tuning.add_command(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, and return its exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe's encoding lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.run(arguments)
    except BrokenPipeError:  # as under `| head`; Python's last flush would complain again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, ArithmeticError, ModuleNotFoundError) as error:
        print("fusedmm: error:", *str(error).splitlines() or ["out of memory"], file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
