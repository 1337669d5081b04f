"""Decomposes every operation: runs its reference definition in ordinary PyTorch.

It runs wherever no fused rule exists: in forward mode, under ``torch.func``, while a model is
traced or exported to ONNX, and for some higher derivatives. A fused operator would drop tangents.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedmm import _dispatch
from fusedmm._core.aliases import Array, DType
from fusedmm._core.dense import as_dense
from fusedmm._core.devices import DeviceArray
from fusedmm._core.dtypes import name_of, real_dtype
from fusedmm._core.sparse import Sparse
from fusedmm._core.tensors import numpy_dtype
from fusedmm._ir.call import read_leaves
from fusedmm._ir.expression import Node
from fusedmm._ir.request import Request
from fusedmm._ops.attention import Attention
from fusedmm._ops.edge_program import EdgeProgram
from fusedmm._ops.operation import Operation, Policy
from fusedmm._ops.walk import Walk
from fusedmm._planning.state import PlanState
from fusedmm._planning.structure import Structure

from . import _compat, _interpreter
from ._arrays import threads
from ._interpreter import Edges

Function = Callable[..., Tensor]

_ORDINARY = {Tensor, torch.nn.Parameter, type(None)}

# The graphs that were made from an input of the trace in hand, and so must follow it.
traced_edges: "weakref.WeakKeyDictionary[Structure, Edges]" = weakref.WeakKeyDictionary()


def is_transforming() -> bool:
    # Asking ONNX takes microseconds, and its exporters always trace or compile.
    could_export = torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()
    is_exporting = could_export and torch.onnx.is_in_onnx_export()
    return bool(_compat.has_transforms() or is_tracing() or is_exporting)


def is_eager(tensors: Sequence[Tensor | None]) -> bool:
    """Return whether the custom operator, which costs a whole small call, may be skipped."""
    return (
        not torch.compiler.is_compiling()
        and _ORDINARY.issuperset(map(type, tensors))
        and not _compat.dispatch_modes()
        and not any(each.is_meta for each in tensors if each is not None)
    )


def is_tracing() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def is_needed(G: Tensor | None = None) -> bool:
    """Return whether only the decomposition can run, as for a gradient `G` that is a batch."""
    if _compat.forward_ad_level() >= 0 or is_transforming():
        return True
    return G is not None and _compat.is_batched_gradient(G)


@contextlib.contextmanager
def constants() -> Iterator[None]:
    """Silence ``torch.jit.trace``'s warnings about shapes and tables that really are constants."""
    with contextlib.ExitStack() as stack:
        if is_tracing():  # only then, as the filters belong to all threads
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore", torch.jit.TracerWarning)  # type: ignore[attr-defined]
        yield


class ShapeReader:
    """Gives the checks a NumPy array of each tensor's shape and dtype, with nothing in it."""

    policy = Policy.TORCH

    def __init__(self) -> None:
        self.tensors: dict[int, tuple[Array, Tensor]] = {}

    def matrix(self, given: Any, name: str = "A", is_checked: bool = False) -> Any:
        return given

    def as_stored(self, given: Any) -> Any:
        return given

    def dense(self, given: Any, name: str) -> Array:
        if not isinstance(given, Tensor):
            return as_dense(given, name)
        return self.standing_for(given, tuple(map(int, given.shape)), numpy_dtype(given.dtype))

    def standing_for(self, tensor: Tensor, shape: tuple[int, ...], dtype: DType) -> Array:
        array = np.broadcast_to(np.zeros((), dtype), shape)
        self.tensors[id(array)] = array, tensor
        return array

    def tensor(self, array: Array) -> Tensor:
        return self.tensors[id(array)][1] if id(array) in self.tensors else as_tensor(array)


def as_tensor(array: Array | DeviceArray) -> Tensor:
    """Return a copy on the host, in the widest dtype of its kind."""
    array = array.array.get() if isinstance(array, DeviceArray) else array
    dtype = {"b": bool, "i": np.int64}.get(array.dtype.kind, np.float64)
    return torch.tensor(np.array(array, dtype))


def edges_of(A: PlanState, device: torch.device) -> Edges:
    if is_tracing() and A.structure in traced_edges:
        return traced_edges[A.structure]
    rows, columns = (
        torch.tensor(each, dtype=torch.int64, device=device) for each in A.coordinates()
    )
    return Edges(rows, columns, A.shape[0])


def on_leaves(
    request: Request, leaves: dict[Node, Tensor], edges: Edges, winners: Tensor | None = None
) -> Tensor:
    return _interpreter.run(request, leaves, edges, winners).to(
        getattr(torch, name_of(request.element))
    )


def _drawn_mask(op: Attention, A: PlanState, V: Tensor, seed: Tensor) -> Tensor:
    """Return the kernel's dropout mask, by running it with each edge in a row of its own."""
    heads, places = tuple(V.shape[1:-1]), np.arange(A.nnz + 1)
    alone = Sparse((A.nnz, 1), A.nnz, places, np.zeros(A.nnz, np.int64), places[:-1])
    operands = np.zeros((A.nnz, *heads)), np.zeros((1, *heads)), np.ones((1, *heads, 1))
    more = None, None, np.array(int(seed))
    weights = _dispatch.execute(
        Attention(True, 0.0, op.dropout), alone, (*operands, *more), threads()
    )
    return torch.tensor(weights[..., 0] > 0)


def _walked(
    walk: Walk,
    A: PlanState,
    element: DType,
    reader: ShapeReader,
    edges: Edges,
    winners: Tensor | None,
) -> Tensor:
    operands = list(walk.operands)
    for k, (side, inner) in enumerate(operands):
        if isinstance(inner, Walk):
            found = _walked(inner, A, real_dtype(element), reader, edges, None)
            shape = A.shape[0], *map(int, found.shape[1:])
            operands[k] = side, reader.standing_for(found, shape, real_dtype(element))
    request, places, arrays = walk._replace(operands=operands).traced(A, element, False)
    arrays |= {leaf: operands[k][1] for leaf, k in places.items()}
    return on_leaves(request, {n: reader.tensor(a) for n, a in arrays.items()}, edges, winners)


def _interpreted(op: EdgeProgram, A: PlanState, operands: Sequence[Tensor]) -> Tensor:
    """Run an edge program's expression on every edge at once."""
    tensors = dict(zip(op.leaves, operands, strict=True))
    gpu_first = sorted(operands, key=lambda tensor: tensor.is_cpu)  # a held one may be on the host
    with constants():
        edges = edges_of(A, gpu_first[0].device if operands else torch.device("cpu"))
        leaves = tensors | {leaf: as_tensor(array) for leaf, array in op.constants.items()}
        result = on_leaves(Request(op.roots, op.how, op.element, op.reuse, False), leaves, edges)
        # An operand that the function never reads gets zeros, as if fused.
        for leaf in tensors.keys() - read_leaves(op.roots):
            result = result + tensors[leaf].reshape(-1)[:0].sum().to(result)
    return result


@torch.compiler.disable  # type: ignore[untyped-decorator]
def apply(op: Operation, A: PlanState, operands: Sequence[Any], residual: Any = None) -> Tensor:
    """Run an operation's decomposition. Given a fused maximum's residual, keep its winners."""
    reader, winners = ShapeReader(), None
    if isinstance(op, EdgeProgram):
        return _interpreted(op, A, operands)
    if isinstance(op, Attention):
        if operands[5] is not None:
            operands = *operands[:5], None, _drawn_mask(op, A, operands[2], operands[5])
    elif residual is not None:
        winners = _interpreter.edge_ids(residual)
    device = next((t.device for t in operands if isinstance(t, Tensor)), torch.device("cpu"))
    with constants():
        job, edges = op.bind(reader, A, operands), edges_of(A, device)
        if edges is traced_edges.get(A.structure) and (A.data == 1).all():
            reader.tensors[id(A.data)] = A.data, torch.ones_like(edges.rows)
        return _walked(op.definition(*job.operands), A, job.element, reader, edges, winners)


def _variable(tensor: Tensor) -> Tensor:
    """Return a tensor of its own, so that a derivative by it is a partial one."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def _pulled_back(
    outputs: Sequence[Tensor],
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    gradients: Sequence[Tensor],
    create_graph: bool,
) -> list[Tensor | None]:
    chosen = [each for each, wants in zip(inputs, wanted, strict=True) if wants]
    pairs = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
    found: Sequence[Tensor | None] = [None] * len(chosen)
    if pairs and chosen:
        live, seeds = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            live, chosen, seeds, create_graph=create_graph, allow_unused=True
        )
    listed = iter(
        [torch.zeros_like(x) if g is None else g for g, x in zip(found, chosen, strict=True)]
    )
    return [next(listed) if wants else None for wants in wanted]


def value_and_gradients(
    function: Function, G: Tensor, operands: Sequence[Any], wanted: Sequence[bool]
) -> tuple[Tensor, list[Tensor | None]]:
    """Call a function within a backward pass, and differentiate it by the wanted operands."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [_variable(t) if wants else t for t, wants in zip(operands, wanted, strict=True)]
        value = function(*inputs)
        gradients = _pulled_back([value], inputs, wanted, [G], create_graph)
    return value if create_graph else value.detach(), gradients


def gradients(
    function: Function, G: Tensor, operands: Sequence[Any], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Return a function's gradients by the wanted operands, and None for the others."""
    return value_and_gradients(function, G, operands, wanted)[1]


def second_gradients(
    function: Function,
    G: Tensor,
    operands: Sequence[Any],
    wanted: Sequence[bool],
    outer: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Return the `needed` gradients of G and the operands, from those of the wanted gradients."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        pairs = zip((G, *operands), needed, strict=True)
        G, *inputs = every = [_variable(t) if needs else t for t, needs in pairs]
        firsts = [g for g in gradients(function, G, inputs, wanted) if g is not None]
        given = [(g, seed) for g, seed in zip(firsts, outer, strict=True) if seed is not None]
        return _pulled_back(
            [g for g, _ in given], every, needed, [s for _, s in given], create_graph
        )
