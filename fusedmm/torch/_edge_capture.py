"""Brings an edge function into a graph of ``torch.compile``.

Dynamo calls the function on tensors that have one edge's shapes, and records a subgraph. That makes
every tensor which the function holds an input, and guards every other value that it reads. The
subgraph is never run as it stands. It is replayed on our tracers, which gives the edge program of
an eager call, and that program's operator is what a back end compiles.
"""

import contextlib
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from fusedmm._core.aliases import Array
from fusedmm._core.dense import as_dense
from fusedmm._core.schedule import Schedule
from fusedmm._core.tensors import numpy_dtype
from fusedmm._ir.call import element_dtype, traced
from fusedmm._ir.expression import SHARED
from fusedmm._ir.products import Reuse
from fusedmm._ir.tracing import Trace, Tracer

from . import _compat
from ._arrays import dense_tensor
from ._edge_programs import program_of
from ._handles import Matrix
from ._operators import apply
from ._tracers import TensorTracer

_FROM_NUMPY = "fusedmm_from_numpy"  # in a node's meta: its tensor is a NumPy array to the user
_ARITHMETIC = {operator.add, operator.sub, operator.mul, operator.truediv}
# Python's operators, by the name of the tensor's method that a mode is shown in their place.
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("abs", "neg", "add", "sub", "mul", "matmul")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "ne", "__eq__")},
    **{f"__{name}__": getattr(operator, f"__{name}__") for name in ("and", "or", "xor", "invert")},
    **{f"__i{name}__": getattr(operator, f"i{name}") for name in ("and", "or", "xor")},
    **{f"bitwise_{name}": getattr(operator, f"__{name}__") for name in ("and", "or", "xor")},
    **{f"{name}_": getattr(operator, f"i{name}") for name in ("add", "sub", "mul", "pow")},
    "positive": operator.pos,
    "pow": operator.pow,
    "div": operator.truediv,
    "div_": operator.itruediv,
    "__floordiv__": operator.floordiv,
    "floor_divide_": operator.ifloordiv,
    "remainder": operator.mod,
    "remainder_": operator.imod,
    "__rsub__": lambda right, left: left - right,
    "__rdiv__": lambda right, left: left / right,
    "__rfloordiv__": lambda right, left: left // right,
    "__rmod__": lambda right, left: left % right,
    "__rpow__": lambda right, left: left**right,
}
_NUMPYS_METHODS = (
    *("__getitem__", "clip", "dot", "squeeze", "transpose"),
    *("all", "any", "max", "mean", "min", "sum"),
)


class _Marked(NamedTuple):
    """An operand whose length may be symbolic, and so is left for the operator to check."""

    tensor: Tensor


def _shaped_like(given: object, name: str) -> Array:
    """Return an array with a tensor's shape and dtype, and with none of its values."""
    if isinstance(given, _Marked):
        if dense_tensor(given.tensor, name).ndim == 0:
            raise ValueError(f"{name} is marked, but is a single number; expected an array")
        tensor, shape = given.tensor, (1, *given.tensor.shape[1:])
    elif isinstance(given, Tensor):
        tensor, shape = dense_tensor(given, name), given.shape
    else:
        return as_dense(given, name)
    return np.broadcast_to(np.zeros((), numpy_dtype(tensor.dtype)), tuple(map(int, shape)))


def applied_by_shapes(
    matrix: Matrix,
    fn: Callable[..., Any],
    operands: Sequence[tuple[int, Any]],
    how: str,
    schedule: Schedule | None,
    from_numpy: Container[int] = (),
) -> Tensor:
    """Trace a function without reading any tensor's values, and apply its program.

    `from_numpy` has the ids of the tensors that stand for NumPy arrays, which set no dtype.
    """
    marked = {id(given): _Marked(given) for _, given in operands if isinstance(given, Tensor)}
    operands = [(s, x if s == SHARED else marked.get(id(x), x)) for s, x in operands]
    trace, roots = traced(None, fn, operands, how, _shaped_like, TensorTracer)
    given = {leaf: x.tensor if isinstance(x, _Marked) else x for leaf, x in trace.given.items()}
    reuse = Reuse.of((matrix.rows, matrix.columns), matrix.edges)
    op, tensors = program_of(roots, how, given, trace.arrays, reuse, schedule)
    typed = tuple(leaf for leaf in op.leaves if id(given[leaf]) not in from_numpy)
    op.element = element_dtype(roots, tuple(given), typed)
    return apply(op, matrix.handle, matrix.edges if how == "edges" else matrix.rows, *tensors)


@contextlib.contextmanager
def _breaking_graph() -> Iterator[None]:
    """Have Dynamo break its graph at a refusal, so that the eager call can raise its own error."""
    try:
        yield
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        raise NotImplementedError(str(error)) from error


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _on_one_edge(side: int, operand: Tensor) -> Tensor:
    """Mark an operand in the subgraph, and return a tensor of the shape that one edge sees."""
    # Dynamo's copy of NumPy refuses some calls that NumPy and the tracers take.
    _compat.wrap_numpy_calls(_compat.recording_subgraph()[0], _breaking_graph())
    return operand.new_empty(operand.shape if side == SHARED else operand.shape[1:])


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _reduced(returned: Any, matrix: Any, how: str, tiling: Any) -> Tensor:
    """Mark the end of the subgraph, and give Dynamo an example of the program's result."""
    graph, from_numpy = _compat.recording_subgraph()
    _compat.stop_wrapping_calls(graph)
    for node in from_numpy:
        node.meta[_FROM_NUMPY] = True
    with _breaking_graph():
        return _replayed(graph, _compat.example_values(graph))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _method(name: str, *args: Any, **kwargs: Any) -> Any:
    """Record a method that a tracer reads as NumPy does, and give Dynamo an example result."""
    graph, _ = _compat.recording_subgraph()
    if _varying(graph).isdisjoint(list(graph.nodes)[-1].all_input_nodes):
        return getattr(args[0], name)(*args[1:], **kwargs)
    trace = Trace(_shaped_like, TensorTracer)

    def as_tracer(value: Any) -> Any:
        return trace.wrap(trace.node(value)) if isinstance(value, Tensor) else _concrete(value)

    (tracer, *others), options = fx.node.map_aggregate((args, kwargs), as_tracer)
    with _breaking_graph():
        result = getattr(tracer, name)(*others, **options)
    dtype = torch.bfloat16 if result.dtype.names else getattr(torch, result.dtype.name)
    return args[0].new_empty(result.shape, dtype=dtype)


class _NumPysMethods(TorchFunctionMode):
    """Keeps Dynamo from trying ``x[::-1]``, ``x.max(0)`` and the like by PyTorch's rules."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if function is getattr(Tensor, name, None) or name in ("pow", "pow_"):
            # An operator comes as a tensor's method, which NumPy's arrays lack.
            if name in _OPERATORS and not kwargs:
                return _OPERATORS[name](*args)
            if name in _NUMPYS_METHODS:
                return _method(name, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))


def _varying(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes that are tracers in an eager call: the operands, and all made of them."""
    varying: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target is _on_one_edge or not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    return varying


def _call(node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Do what a node of the subgraph does."""
    target: Any = node.target
    if target is _method:
        return getattr(args[1], args[0])(*args[2:], **kwargs)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def _concrete(value: Any) -> Any:
    """Return a symbolic number's value, for which Dynamo then adds a guard."""
    if isinstance(value, torch.SymFloat):
        return float(value)
    if isinstance(value, torch.SymBool):
        return bool(value)
    return int(value) if isinstance(value, torch.SymInt) else value


def _as_tensor(value: Any) -> Any:
    """Return a symbolic float as a tensor, so that another value needs no new compilation."""
    if not isinstance(value, torch.SymFloat):
        return value
    return torch.ones((), dtype=torch.float64, device="cpu").mul(value)


def _replayed(graph: fx.Graph, known: dict[fx.Node, Any]) -> Tensor:
    """Apply the edge program of a subgraph. `known` has its inputs' values, and may have more."""
    nodes, varying = list(graph.nodes), _varying(graph)
    end = next(node for node in nodes if node.target is _reduced)
    steps = nodes[: nodes.index(end)]
    for node in steps:  # what `fn` computes of the tensors that it holds is ordinary PyTorch
        if node not in varying and node not in known:
            known[node] = _call(node, *_arguments(node, known))
    marks = [node for node in steps if node.target is _on_one_edge]

    def fn(*tracers: Tracer) -> Any:
        values = known | dict(zip(marks, tracers, strict=True))
        for node in steps:
            if node in varying and node.target is not _on_one_edge:
                convert = _as_tensor if node.target in _ARITHMETIC else _concrete
                args, kwargs = fx.node.map_aggregate(_arguments(node, values), convert)
                in_numpy = _compat.numpy_call(node.target)
                values[node] = in_numpy(*args, **kwargs) if in_numpy else _call(node, args, kwargs)
        return fx.map_arg(end.args[0], lambda node: _concrete(values[node]))

    matrix, how, tiling = fx.map_arg(end.args[1:], known.__getitem__)
    schedule = tiling and Schedule(**{name: _concrete(size) for name, size in tiling.items()})
    operands = [_arguments(mark, known)[0] for mark in marks]
    from_numpy = {id(value) for node, value in known.items() if node.meta.get(_FROM_NUMPY)}
    return applied_by_shapes(Matrix(*matrix), fn, operands, how, schedule, from_numpy)


def _arguments(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    """Return the values of a node's positional arguments and of its keywords."""
    return fx.map_arg((node.args, node.kwargs), values.__getitem__)


def recorded(
    matrix: Matrix,
    fn: Callable[..., Any],
    operands: Sequence[tuple[int, Any]],
    how: str,
    schedule: Schedule | None,
) -> Tensor:
    """Call the function between the two marks. Only Dynamo runs this, to record the subgraph."""
    on_one_edge = [
        _on_one_edge(side, given) if isinstance(given, Tensor | np.ndarray) else given
        for side, given in operands
    ]
    tiling = None
    if schedule is not None:
        tiling = {"feature_tile": schedule.feature_tile, "column_block": schedule.column_block}
    mode = _NumPysMethods()  # a subgraph may not enter one by `with`, which is a side effect
    _compat.with_side_effects(mode.__enter__)
    returned = fn(*on_one_edge)
    _compat.with_side_effects(mode.__exit__, None, None, None)
    result: Tensor = _reduced(returned, tuple(matrix), how, tiling)
    return result


def replaying(subgraph: fx.GraphModule) -> Callable[..., tuple[Tensor]]:
    """Return the function that takes the place of a subgraph which Dynamo recorded."""
    inputs = subgraph.graph.find_nodes(op="placeholder")
    return lambda *values: (_replayed(subgraph.graph, dict(zip(inputs, values, strict=True))),)
