"""Says what became of each stretch, for `fusedmm.torch.explain`."""

import itertools
import os
import re
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fusedmm.torch import _compat

from ..report import Record, Report
from ..tally import Need, shortened
from ..writes import name_of
from .calls import Call
from .expressions import Stretch
from .rewriting import Rewriting
from .selection import Selection
from .steps import Step

_NOT_NAMES = {"L", "G", "self", "fn", "_modules", "getattr", "_orig_mod"}


class Line(NamedTuple):
    position: int
    record: Record
    code: str


class _Collected(threading.local):
    lines: list[Line] | None = None  # while `explain` runs


collected = _Collected()


def _path_of(call: Call) -> list[str]:
    """Return the parts of the name that `named_modules` has for the module that made a call."""
    modules = list((call.node.meta.get("nn_module_stack") or {}).values())
    parts = re.findall(r"\w+", modules[-1][0]) if modules else []
    return [part for part in parts if part not in _NOT_NAMES]


def _code_of(call: Call) -> str:
    """Return the user's line behind a call, which is that of a module's method if there is one."""
    pattern = r'File "(.*)", line \d+, in (.*)\n *(.*)'
    frames = re.findall(pattern, call.node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + os.sep)]
    methods = [frame for frame in own if frame[1] in ("forward", "message")]
    return shortened((methods or own)[-1][2]) if own else ""


def _obstacle_of(step: Step, selection: Selection) -> str:
    """Return why the values of a step are stored."""
    call, why = selection.analysis.obstacles.get(step, (None, None))
    if call is None or why is None:
        return "later steps"
    if call.node.op == "output":
        return "the code outside the compiled graph"
    return Need.of_call(name_of(call.function), why).described(_code_of(call))


def _line(stretch: Stretch, is_fused: bool, reason: str) -> Line:
    paths = [_path_of(step.call) for step in stretch.steps if step.index or step is stretch.last]
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    name = ".".join(parts[0] for parts in shared)
    last = stretch.last.call
    return Line(last.position, Record(name, is_fused, reason), _code_of(last))


def lines_of(selection: Selection, rewriting: Rewriting | None) -> list[Line]:
    """Return a line for each stretch of a graph that has just run."""
    lines = [
        _line(stretch, False, "; ".join(filter(None, (why.reason, why.advice))))
        for stretch, why in selection.declined
    ]
    for call, runner in rewriting.runners.items() if rewriting else ():
        stretch = selection.stretches[call]
        last, reason = stretch.last, runner.tally.kernels()
        if sum(not step.is_view for step in stretch.steps) > 1:
            kept = (
                "" if last.scatter else f"; stores its result for {_obstacle_of(last, selection)}"
            )
            lines.append(_line(stretch, True, reason + kept))
        elif last.scatter:
            lines.append(_line(stretch, False, "only reduces values that were already stored"))
        else:
            reason = f"stores its edges' values for {_obstacle_of(last, selection)}"
            lines.append(_line(stretch, False, reason))
    return sorted(lines, key=lambda line: line.position)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Run a model once under the back end, and report on each of its stretches.

    A stretch gathers rows by index tensors, works on each edge by itself, and then scatters or
    keeps the result.

    Parameters
    ----------
    model : torch.nn.Module or function
        It is compiled with ``backend="fusedmm"``, unless it has been compiled already.
    *args, **kwargs
        The arguments of the one call.

    Returns
    -------
    sequence
        It prints as a table. Each stretch has a record with the ``name`` of the module that it is
        in, ``fused`` and ``reason``. ``reason`` says why it was not fused, or which kind of kernel
        ran.
    """
    from .backend import backend  # which imports this module

    compiled = model if _compat.is_compiled(model) else torch.compile(model, backend=backend)
    outer, lines = collected.lines, list[Line]()
    collected.lines = lines
    try:
        compiled(*args, **kwargs)
    finally:
        collected.lines = outer
    found = tuple(line.record for line in lines)
    return Report(found, tuple(line.code for line in lines), ("module", "ends in"))
