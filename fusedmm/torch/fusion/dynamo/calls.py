"""Reads Dynamo's graph into plain records of its calls, with their results' shapes.

A length that may change from call to call is a SymPy expression. Nothing here adds a guard, so no
analysis of ours can make Dynamo compile a model again.
"""

import dataclasses
import inspect
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from fusedmm.torch import _compat
from fusedmm.torch._arrays import is_fused_where

from ..frame import KINDS

Size = Any  # an int or a SymPy expression

# These change a tensor's shape in place, and thus the example that Dynamo kept of earlier calls.
_RESHAPING = {
    *("unsqueeze_", "squeeze_", "t_", "transpose_", "swapaxes_", "swapdims_"),
    *("resize_", "resize_as_", "as_strided_", "set_"),
}


class Meta(NamedTuple):
    """What is known of an ordinary tensor before the graph runs."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    place: tuple[Size, ...]  # its offset and strides
    device: torch.device

    @property
    def is_contiguous(self) -> bool:
        step: Size = 1
        for length, stride in zip(self.shape[::-1], self.place[:0:-1], strict=True):
            if length != 1 and stride != step:
                return False
            step = step * length
        return True


@dataclasses.dataclass(eq=False, repr=False)
class Call:
    """One node of the graph. The rules read it as they would read its result."""

    node: fx.Node
    position: int
    example: Any  # a `Meta`, a number, a tuple of those, or None for anything else
    storages: frozenset[int]  # of all the tensors in its result
    is_parameter: bool = False
    has_gradient: bool = False
    # These are filled in by `bind`.
    function: Any = None
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    inputs: dict[fx.Node, "Call"] = dataclasses.field(default_factory=dict)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.example, Meta)

    @property
    def is_input(self) -> bool:
        return self.node.op in ("placeholder", "get_attr")

    @property
    def shape(self) -> tuple[Size, ...]:
        shape: tuple[Size, ...] = self.example.shape
        return shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.example.dtype
        return dtype

    def fixed(self, known: Mapping[sympy.Symbol, Size]) -> "Call":
        """Return an unbound copy in which these symbols are numbers, or other symbols."""
        example = _substituted(self.example, known) if known else self.example
        return Call(
            self.node, self.position, example, self.storages, self.is_parameter, self.has_gradient
        )

    def bind(self, current: Callable[[fx.Node], "Call"]) -> None:
        """Spell the call as a function of PyTorch's, on numbers and the calls that made tensors."""

        def argument(node: fx.Node) -> Any:
            call = self.inputs[node] = current(node)
            return call if call.storages or call.example is None else call.example

        arguments = list(fx.map_arg(self.node.args, argument))
        self.options = dict(fx.map_arg(self.node.kwargs, argument))
        self.function, arguments = _function_of(self.node, arguments)
        if isinstance(self.function, types.FunctionType):
            names = list(inspect.signature(self.function, follow_wrapped=False).parameters)
            if "inplace" in names[: len(arguments)]:
                self.options["inplace"] = arguments.pop(names.index("inplace"))
        self.arguments = tuple(map(_plain, arguments))
        self.options = {name: _plain(value) for name, value in self.options.items()}


def _plain(argument: Any) -> Any:
    """Replace FX's own immutable lists by ordinary ones."""
    return list(argument) if isinstance(argument, list) else argument


def _function_of(node: fx.Node, arguments: list[Any]) -> tuple[Any, list[Any]]:
    """Return the function that a rule would be registered for, with its arguments."""
    target: Any = node.target
    if getattr(target, "__module__", None) == "torch_geometric.hash_tensor":
        # Importing PyG wraps a few of PyTorch's functions, which stay the same for plain tensors.
        target = getattr(_compat.builtins, target.__name__.removeprefix("_new_"), target)
    if node.op == "call_method":
        return getattr(Tensor, target, None), arguments
    if (
        node.op != "call_function"
        or getattr(operator, getattr(target, "__name__", ""), 0) != target
    ):
        return target if node.op == "call_function" else None, arguments
    name = target.__name__.strip("_")
    is_tensor = [isinstance(each, Call) and each.is_tensor for each in arguments]
    if is_tensor == [False, True] and hasattr(Tensor, f"__r{name}__"):
        return getattr(Tensor, f"__r{name}__"), arguments[::-1]
    is_own = isinstance(arguments[0], Call) and not isinstance(arguments[0].example, tuple)
    is_own |= is_tensor[0]
    return getattr(Tensor, f"__{name}__", target) if is_own else target, arguments


def _number(value: Any) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        is_whole, value = isinstance(value, torch.SymInt), _compat.expression_of(value)
        return value if not value.is_number else int(value) if is_whole else float(value)
    return value


def _substituted(example: Any, known: Mapping[sympy.Symbol, Size]) -> Any:
    if isinstance(example, Meta):
        shape, place = (_substituted(part, known) for part in (example.shape, example.place))
        return Meta(shape, example.dtype, place, example.device)
    if isinstance(example, tuple):
        return tuple(_substituted(part, known) for part in example)
    if not isinstance(example, sympy.Expr) or example.free_symbols.isdisjoint(known):
        return example
    value = example.xreplace({symbol: sympy.sympify(n) for symbol, n in known.items()})
    return int(value) if value.is_Integer else value


def _example_of(value: Any, reshaped: set[int]) -> Any:
    if isinstance(value, Tensor):
        is_plain = type(value) is _compat.FakeTensor and value.layout == torch.strided
        if not is_plain or value.is_nested or id(value) in reshaped:
            return None
        if not is_fused_where(value) or value.dtype not in KINDS:
            return None
        place = tuple(map(_number, (value.storage_offset(), *value.stride())))
        return Meta(tuple(map(_number, value.shape)), value.dtype, place, value.device)
    if isinstance(value, tuple | list):
        return tuple(_example_of(part, reshaped) for part in value)
    is_number = isinstance(value, int | float | torch.SymInt | torch.SymFloat)
    return _number(value) if is_number else None


def _storages_of(value: Any) -> frozenset[int]:
    """Return the memory behind a result's tensors. All that have no plain memory count as one."""
    tensors = [each for each in tree_leaves(value) if isinstance(each, Tensor)]
    return frozenset(
        _compat.storage_id(t) if type(t) is _compat.FakeTensor and t.layout == torch.strided else 0
        for t in tensors
    )


def calls_of(graph: fx.Graph) -> list[Call]:
    """Return a record for each of the graph's nodes. None is bound yet."""
    values = _compat.example_values(graph)
    reshaped = {id(values.get(node)) for node in graph.nodes if node.target in _RESHAPING}
    return [
        Call(
            node,
            position,
            _example_of(value := values.get(node), reshaped),
            _storages_of(value),
            isinstance(value, torch.nn.Parameter),
            isinstance(value, Tensor) and value.requires_grad,
        )
        for position, node in enumerate(graph.nodes)
    ]
