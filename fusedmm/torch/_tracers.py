"""Lets an edge function use PyTorch's functions, tensor methods and modules beside NumPy's."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fusedmm._ir.expression import Node
from fusedmm._ir.indexing import Key
from fusedmm._ir.interpreter import SEEDS
from fusedmm._ir.tracing import Tracer, update
from fusedmm._ir.unsupported import untraceable

from ._frames import Frame
from ._plain import is_eager
from ._rules import RULES, VIEWS, call_rule

# What Python's operators come as, when a tensor stands on their left.
_OPERATORS = {
    getattr(Tensor, name)
    for name in ("add", "sub", "mul", "div", "pow", "matmul", "lt", "le", "gt", "ge", "eq", "ne")
}


class _OneEdge(Frame):
    def __init__(self, known: Tracer) -> None:
        self._known = known

    def node(self, value: Any) -> Node:
        return self._known._trace.node(value)

    def keys(self, parts: tuple[Any, ...], rank: int) -> list[Key]:
        return list(map(self._known._key, parts))

    def seed(self) -> Node:
        if is_eager(()):
            return super().seed()
        # A graph that is being compiled draws it each time that it runs.
        return self.whole(torch.randint(2, SEEDS, (), device="cpu").double())

    def detached(self, node: Node) -> NoReturn:
        raise untraceable("uses detach", "pass a detached operand as well")


class _Size(int):
    """NumPy's attribute, and PyTorch's method."""

    shape: torch.Size

    def __call__(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


def _either(name: str, is_torchs: Callable[..., bool]) -> Callable[..., Any]:
    """Make a method that both libraries have: NumPy's, unless only PyTorch takes its arguments."""

    def call(self: "TensorTracer", *arguments: Any, **options: Any) -> Any:
        if any(
            key.startswith(("dim", "start_", "end_")) or key == "keepdim" for key in options
        ) or (is_torchs(self, *arguments)):
            return self.__torch_function__(getattr(Tensor, name), (), (self, *arguments), options)
        if name in ("max", "min") and arguments:
            self._met("ambiguous", f"{name}({arguments[0]}); write a{name} or axis=")
        if name == "transpose" and arguments in ((0, 1), (-2, -1)):
            self._met("ambiguous", f"transpose{arguments}; write .T")
        return getattr(Tracer, name)(self, *arguments, **options)

    return call


class TensorTracer(Tracer):
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        known = first_among((*arguments, *options.values()), cls)
        if (rule := RULES.get(function)) is None:
            raise untraceable(
                f"uses PyTorch's {function.__name__}",
                "apply it to the operand before the call, or write it with the functions that the "
                "manual lists",
            )
        if not function.__name__.startswith("__") and function not in _OPERATORS:
            known._met("torch", function.__name__)
        found = call_rule(rule, (_OneEdge(known), *arguments), options)
        wrap = known._view if rule in VIEWS else known._trace.wrap
        if options.get("inplace"):
            return update(known, wrap(found))
        return wrap(found) if isinstance(found, Node) else tuple(map(wrap, found))

    def _met(self, kind: str, what: str) -> None:
        """Refuse a call that the two libraries read differently, once both are in play."""
        met = self._trace.remarks
        met[kind] = what
        if len(met) > 1:
            raise TypeError(
                f"fn uses PyTorch's {met['torch']}, and a method that means something else in "
                f"NumPy: {met['ambiguous']}"
            )

    def __getattr__(self, name: str) -> Any:
        function = None if name.startswith("_") else getattr(Tensor, name, None)
        if not callable(function) or (function not in RULES and hasattr(np.ndarray, name)):
            return super().__getattr__(name)
        return lambda *given, **named: self.__torch_function__(function, (), (self, *given), named)

    @property
    def size(self) -> _Size:
        size = _Size(self._node.size)
        size.shape = torch.Size(self.shape)
        return size

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return self._node.size

    def t(self) -> Any:
        return self.T

    sum, mean, any, all, squeeze = (
        _either(name, lambda *_: False) for name in ("sum", "mean", "any", "all", "squeeze")
    )
    max, min = (
        _either(name, lambda self, other=None, *_: isinstance(other, Tracer | Tensor))
        for name in ("max", "min")
    )
    flatten = _either("flatten", lambda self, *dims: bool(dims))
    transpose = _either("transpose", lambda self, *dims: len(dims) == 2 < self.ndim)


def first_among(arguments: Any, kind: Any) -> Any:
    """Return the first argument of this kind, looking inside lists such as ``cat`` takes."""
    for each in arguments:
        if isinstance(each, kind):
            return each
        if isinstance(each, list | tuple) and (found := first_among(each, kind)) is not None:
            return found
    return None
