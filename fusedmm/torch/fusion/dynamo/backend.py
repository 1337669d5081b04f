"""The function that ``torch.compile`` calls, and the graphs that stand in for Dynamo's."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from fusedmm._backends.cpu.codegen import compiler
from fusedmm._ir.unsupported import Unsupported
from fusedmm.torch import _compat, _plain

from ..frame import is_ordinary
from . import records
from .analysis import Analysis, bound, edge_counts
from .calls import Call, Size, calls_of
from .indexing import indexing_in
from .rewriting import Rewriting
from .selection import Selection
from .subgraphs import prepare_subgraphs

_OPTIONS = ("force", "inductor")
_MOST_VARIANTS = 64
_OVERLAPPING = Unsupported("it changes an input in place that shares its memory with another")
_TRANSFORMED = Unsupported("a transform of PyTorch's is running, such as vmap, jvp or tracing")


class _Variant(NamedTuple):
    run: Callable[..., Any]
    selection: Selection
    rewriting: Rewriting | None
    changed: Sequence[int] = ()  # the places of the inputs that it changes


def _extent(tensor: torch.Tensor) -> range:
    storage = tensor.untyped_storage()
    return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())


def _shares_memory(inputs: Sequence[Any], changed: Sequence[int]) -> bool:
    """Return whether a changed input overlaps another, which Dynamo has no guard against."""
    extents = {k: _extent(given) for k, given in enumerate(inputs) if is_ordinary(given)}
    return any(
        k != place and own.start < other.stop and other.start < own.stop
        for place, own in extents.items()
        if place in changed
        for k, other in extents.items()
    )


def _symbols_in(lengths: Sequence[Size]) -> set[sympy.Symbol]:
    return {s for n in lengths if isinstance(n, sympy.Expr) for s in n.free_symbols}


def _vertex_symbols(calls: list[Call]) -> set[sympy.Symbol]:
    """Return the symbols in the lengths of the tables that are gathered from or scattered to."""
    return _symbols_in([use.table.shape[0] for use in filter(None, map(indexing_in, calls))])


def _width_symbols(calls: list[Call]) -> set[sympy.Symbol]:
    """Return the symbols that kernels need the values of: all but counts of edges and vertices."""
    counts = edge_counts(calls)
    per_edge = [call for call in calls if call.is_tensor and counts.intersection(call.shape[:1])]
    widths = _symbols_in([n for call in per_edge for n in call.shape[1:]])
    return widths - _symbols_in(list(counts)) - _vertex_symbols(calls)


def _obstacle() -> Unsupported | None:
    """Return why nothing can be fused in this process, if that is so."""
    if _compat.MISSING:
        return Unsupported(f"this PyTorch has no {_compat.MISSING[0]}", advice="upgrade fusedmm")
    if reason := compiler.absence():
        return Unsupported(reason, advice="install GCC or Clang, or set CC")
    return None


def _finished(module: fx.GraphModule, inductor: bool) -> Callable[..., Any]:
    return torch.compile(module.forward) if inductor else module.forward


class FusedGraph:
    """Runs one of Dynamo's graphs, rewritten for its widths and for about its numbers of edges."""

    def __init__(
        self, module: fx.GraphModule, calls: list[Call], force: bool, inductor: bool
    ) -> None:
        self._module, self._calls, self._force, self._uses_inductor = module, calls, force, inductor
        inputs = [call for call in self._calls if call.node.op == "placeholder"]
        self._symbols = {
            call.example: place
            for place, call in enumerate(inputs)
            if isinstance(call.example, sympy.Symbol) and call.example.is_integer
        }
        self._widths = _width_symbols(self._calls) & self._symbols.keys()
        vertices = _vertex_symbols(self._calls)
        self._vertices = [symbol for symbol in self._symbols if symbol in vertices]
        self._unfused = _finished(module, inductor)
        self._analysis = functools.lru_cache(_MOST_VARIANTS)(self._new_analysis)
        self._variant = functools.lru_cache(_MOST_VARIANTS)(self._new_variant)

    def _new_analysis(self, known: tuple[tuple[sympy.Symbol, Size], ...]) -> Analysis:
        return Analysis([call.fixed(dict(known)) for call in self._calls])

    def _new_variant(
        self, sizes: tuple[int, ...], equals: tuple[int, ...], obstacle: Unsupported | None
    ) -> _Variant:
        """`equals` has, for each count of vertices, the place of the first one that it equals."""
        values = dict(zip(self._symbols, sizes, strict=True))

        def estimate(length: Size) -> int:
            if not isinstance(length, sympy.Expr):
                return int(length)
            # A length that depends on the data is taken to be as the longest that is known.
            guess = max(values.values(), default=0)
            return int(length.subs({s: values.get(s, guess) for s in length.free_symbols}))

        known = [(symbol, n) for symbol, n in values.items() if symbol in self._widths]
        known += [(self._vertices[k], self._vertices[at]) for k, at in enumerate(equals) if at < k]
        analysis = self._analysis(tuple(known))
        selection = Selection(analysis, estimate, self._force, obstacle or _obstacle())
        if not selection.stretches:
            return _Variant(self._unfused, selection, None)
        wrap = torch.compiler.disable if self._uses_inductor else lambda function: function
        rewriting = Rewriting(self._module, selection, wrap)
        inputs = [call for call in analysis.calls if call.node.op == "placeholder"]
        changed = [k for k, call in enumerate(inputs) if call in analysis.changed_inputs]
        run = _finished(rewriting.module, self._uses_inductor)
        return _Variant(run, selection, rewriting, changed)

    def __call__(self, *inputs: Any) -> Any:
        sizes = [
            inputs[place] if symbol in self._widths else _rounded(inputs[place])
            for symbol, place in self._symbols.items()
        ]
        # Dynamo cannot know that positions and features have as many rows, and so share a plan.
        counts = [inputs[self._symbols[symbol]] for symbol in self._vertices]
        obstacle = _TRANSFORMED if _plain.is_needed() or _compat.dispatch_modes() else None
        key = tuple(sizes), tuple(map(counts.index, counts))
        variant = self._variant(*key, obstacle)
        if variant.changed and _shares_memory(inputs, variant.changed):
            variant = self._variant(*key, _OVERLAPPING)
        results = variant.run(*inputs)
        if records.collected.lines is not None:
            records.collected.lines += records.lines_of(variant.selection, variant.rewriting)
        return results


def _rounded(count: int) -> int:
    """Round down to a power of two."""
    return 1 << count.bit_length() >> 1


def _fused(module: fx.GraphModule, force: bool, inductor: bool) -> Callable[..., Any]:
    prepare_subgraphs(module, functools.partial(_fused, force=force, inductor=inductor))
    calls = bound(calls_of(module.graph))
    if edge_counts(calls):
        return FusedGraph(module, calls, force, inductor)
    return _finished(module, inductor)


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, bool] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Return what runs one of Dynamo's graphs, with its stretches fused."""
    unknown = [f"the option {name!r}" for name in options or () if name not in _OPTIONS]
    if unknown or mode is not None:
        given = unknown[0] if unknown else f"the mode {mode!r}"
        raise ValueError(f"the back end has {given}; expected only the options {_OPTIONS}")
    force, inductor = (bool((options or {}).get(name)) for name in _OPTIONS)
    # Dynamo spells ``weight.data = ...`` as a call that loses the weight's gradient.
    if any(node.target is torch.Tensor.set_ for node in module.graph.nodes):
        raise _compat.SkipFrame("it assigns to a tensor's data")
    return _fused(module, force, inductor)
