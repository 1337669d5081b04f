"""Runs a lowered expression: its kernels, and in PyTorch what belongs to one vertex."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fusedmm._core.aliases import DType
from fusedmm._core.tensors import numpy_dtype
from fusedmm._ir import expression as ir
from fusedmm._ir.expression import COLUMN, EDGE, ROW, SHARED, Kind, Node
from fusedmm._ir.kernels import DEGREES, Detached, Kernel, Number, leaves_of
from fusedmm._ir.lowering import lowered
from fusedmm._ir.operations import Op
from fusedmm._ir.products import Reuse
from fusedmm._ir.tracing import operand_nodes
from fusedmm._ir.views import contiguous
from fusedmm._ops.attention import Attention
from fusedmm._ops.products import SpMM
from fusedmm._ops.softmax import EdgeSoftmax
from fusedmm._planning.state import PlanState
from fusedmm.torch import _interpreter
from fusedmm.torch._arrays import on_gpu, real_dtype
from fusedmm.torch._edge_programs import program_of
from fusedmm.torch._graph_cache import fingerprint
from fusedmm.torch._operators import apply

from .graphs import GraphLookup

_COPIED_WIDTH = 4  # values for each edge, up to which a copy is no larger than the edge_index


class Operands(Protocol):
    """What an expression's leaves stand for."""

    def given(self, leaf: Node) -> Any:
        """Return the leaf's tensor or number."""

    def is_snapshot(self, tensor: Tensor) -> bool:
        """Return whether the tensor is a copy that the layer cannot reach."""


class _OnPairs(NamedTuple):
    """The operands on a plan whose rows stand for these rows of the graph."""

    operands: Operands
    rows: Tensor

    def given(self, leaf: Node) -> Any:
        given = self.operands.given(leaf)
        return given.index_select(0, self.rows) if leaf.side == ROW else given

    def is_snapshot(self, tensor: Tensor) -> bool:
        return self.operands.is_snapshot(tensor)


def _check_unchanged(fingerprints: list[tuple[Tensor, Hashable]], *gradients: Any) -> None:
    if any(fingerprint(tensor) != before for tensor, before in fingerprints):
        raise RuntimeError(
            "a fused layer's edge features have been modified by an inplace operation, but the "
            "backward pass reads them again; change them afterwards, or pass the layer a copy"
        )


@functools.lru_cache(maxsize=512)
def _on_leaves(
    kernel: Kernel, dtypes: tuple[torch.dtype | DType, ...]
) -> tuple[tuple[Node, ...], list[Node]]:
    """Return a kernel's roots with a numbered leaf in place of each operand, and those leaves."""
    leaves, ends = [], {}
    for number, (node, dtype) in enumerate(zip(kernel.operands, dtypes, strict=True)):
        assert node is not None
        stored = numpy_dtype(dtype) if isinstance(dtype, torch.dtype) else dtype
        leaf, ends[node] = operand_nodes(number, stored, node.shape, node.side)
        leaves.append(leaf)
    changed = ir.rebuild(kernel.roots, lambda node: node, ends)
    return tuple(changed[root] for root in kernel.roots), leaves


def _viewed(whole: Tensor, node: Node) -> Tensor:
    (shape, strides, offset), size = node.detail, node.args[0].size
    if ir.without_reshape(node) is not node:
        return whole.reshape(whole.shape[0], *shape)
    taken = [n if stride else 1 for n, stride in zip(shape, strides, strict=True)]
    if not offset and contiguous(tuple(taken)).strides == strides and np.prod(taken) == size:
        return whole.reshape(whole.shape[0], *taken).expand(-1, *shape)
    flat = whole.contiguous()
    own = flat.as_strided((len(flat), *taken), (size, *strides), flat.storage_offset() + offset)
    return own.expand(-1, *shape)


@functools.cache
def _nowhere(device: torch.device) -> Tensor:
    """Return an index for the interpreter, which reads only its length and its device."""
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.int64, device=device)


def _first_used(lengths: Any, device: torch.device) -> Tensor | None:
    """Return each vertex's own number if it has edges, and otherwise that of one that has."""
    if lengths.all():
        return None
    return torch.from_numpy(np.where(lengths, np.arange(len(lengths)), lengths.argmax())).to(device)


class Evaluation:
    """The values of nodes on one graph. Their first axis is the vertices, the edges, or 1."""

    def __init__(
        self,
        state: PlanState,
        dtype: torch.dtype,
        operands: Operands,
        graphs: GraphLookup,
        has_gradient: bool,
    ) -> None:
        self._state, self._dtype, self._graphs = state, dtype, graphs
        self._device = graphs.graph.device
        self._operands, self._given, self._has_gradient = operands, operands.given, has_gradient
        self._fingerprints: dict[
            Node, tuple[Tensor, Hashable]
        ] = {}  # of the leaves that were not copied
        self._dtypes = {
            Kind.BOOL: torch.bool,
            Kind.INTEGER: torch.int64,
            Kind.REAL: real_dtype(dtype),
        }
        self._known: dict[Node, Tensor] = {}
        self._guarded: dict[Node, Tensor] = {}
        self._substitutes: dict[int, Tensor | None] = {}

    def result(self, root: Node) -> Tensor:
        """Return the root's value, which the caller may change in place."""
        inner = root.args[0] if root.op is Op.VIEW else root
        kernel = inner.detail.name if inner.op is Op.INPUT else None
        is_saved = isinstance(kernel, Kernel) and (
            kernel.how == "softmax" or kernel.kind == "edge_softmax"
        )
        is_saved, found = is_saved or inner in self._known, self._value(root)
        self._known.pop(root, None)
        self._known.pop(inner, None)
        return found.clone() if is_saved and found.requires_grad else found.contiguous()

    def _value(self, node: Node) -> Tensor:
        if node not in self._known:
            self._known[node] = self._leaf(node) if node.op is Op.INPUT else self._computed(node)
        return self._known[node]

    def _computed(self, node: Node) -> Tensor:
        if node.op is Op.VIEW and node.args[0].op is Op.INPUT:
            return _viewed(self._value(node.args[0]), node)
        return self._term(node)

    def _term(self, node: Node) -> Tensor:
        """Compute a node so that the NaN of a vertex without edges reaches no shared gradient."""
        if node in self._guarded:
            return self._guarded[node]
        dtype = self._dtypes[node.kind]
        if node.op is Op.INPUT:
            found = self._value(node).to(dtype)
            if node is DEGREES or isinstance(node.detail.name, Kernel):
                return found
            if node.side in (ROW, COLUMN) and (places := self._used(node.side)) is not None:
                found = found.index_select(0, places)
        elif node.op is Op.VIEW:
            found = _viewed(self._term(node.args[0]), node)
        else:
            count = (1, *self._state.shape, self._state.nnz)[node.side]
            edges = _interpreter.Edges(ends := _nowhere(self._device).expand(count), ends, count)
            found = _interpreter.compute(node, list(map(self._term, node.args)), edges, dtype)
        if node.side != ROW or not _reads_results(node):
            self._guarded[node] = found
        return found

    def _used(self, side: int) -> Tensor | None:
        if side not in self._substitutes:
            state = self._state
            self._substitutes[side] = _first_used(
                np.diff(state.indptr) if side == ROW else state.kept("used", self._used_columns),
                self._device,
            )
        return self._substitutes[side]

    def _used_columns(self) -> Any:
        used = np.zeros(self._state.shape[1], bool)
        used[self._state.indices] = True
        return used

    def _leaf(self, node: Node) -> Tensor:
        name = node.detail.name
        if isinstance(name, Kernel):
            return self._run(name)
        if isinstance(name, Detached):
            return self._value(name.leaf).detach()
        if node is DEGREES:
            indptr = self._state.indptr
            return torch.from_numpy(indptr[1:] - indptr[:-1]).to(
                self._device, self._dtypes[Kind.REAL]
            )
        given = self._given(node)
        if not isinstance(given, Tensor):
            return torch.full((1,), given, dtype=self._dtypes[node.kind], device=self._device)
        given = self._for_backward(node, given) if self._has_gradient else given
        return given[None] if node.side == SHARED else given

    def _for_backward(self, leaf: Node, given: Tensor) -> Tensor:
        """Make sure that the backward pass reads the values that the tensor has now.

        PyG saves gathered copies, so its users go on to write ``x += out``. Wide edge features are
        too large to copy; they are hashed, and a change raises an error.
        """
        if self._operands.is_snapshot(given):
            return given
        is_input = given.grad_fn is None and not given.is_inference()
        if leaf.side != EDGE or leaf.size <= _COPIED_WIDTH or not is_input:
            return given.clone()
        alias = given.view_as(given)  # which an assignment to `data` leaves as it is
        self._fingerprints[leaf] = alias, fingerprint(alias)
        return alias

    def _operand(self, node: Node | None) -> Any:
        """Return the node's value in the form that a kernel takes."""
        if node is None:
            return None
        if node.op is Op.CONSTANT and not node.shape:
            return node.detail
        if node.op is Op.INPUT and isinstance(node.detail.name, Number):
            return self._given(node)
        found = self._value(node)[0] if node.side == SHARED else self._value(node)
        if node.kind is Kind.REAL:
            return found if found.dtype == self._dtype else found.to(self._dtype)
        return found.view(torch.uint8) if found.dtype == torch.bool else found

    def _unchanged(self, node: Node | None) -> Tensor | None:
        """Return the given tensor that the node views, if it is no more than that."""
        leaf = node.args[0] if node is not None and node.op is Op.VIEW else node
        if leaf is None or leaf.op is not Op.INPUT or not isinstance(leaf.detail.name, int):
            return None
        given: Tensor = self._given(leaf)
        return given

    def _spmm(self, how: str, *operands: Any) -> Tensor:
        state, (node, weights) = self._state, operands
        stored, weighted = self._unchanged(weights), None
        is_constant = stored is not None and not stored.requires_grad
        if stored is not None and is_constant and stored.numel() == state.nnz and not weights.shape:
            weighted = self._graphs.weighted(state, stored) if stored.dtype == self._dtype else None
        values = None if weighted else self._operand(weights)
        whole = self._unchanged(node)
        if whole is not None and how == "sum" and (values is None or not values.requires_grad):
            whole = whole.to(self._dtype)  # which is not saved, so it needs no copy
            features = _viewed(whole, node) if node.op is Op.VIEW else whole
        else:
            features = self._operand(node)
        op = SpMM(weights is not None, how)
        return apply(op, weighted or state, state.shape[0], features, values)

    def _run(self, kernel: Kernel) -> Tensor:
        result = self._launched(kernel)
        read = (leaf for node in kernel.operands if node for leaf in leaves_of(node))
        names = (n.detail.name.leaf if isinstance(n.detail.name, Detached) else n for n in read)
        fingerprints = [
            self._fingerprints[leaf] for leaf in set(names) if leaf in self._fingerprints
        ]
        if fingerprints and result.grad_fn is not None:
            result.grad_fn.register_prehook(functools.partial(_check_unchanged, fingerprints))
        return result

    def _typed(self, *operands: Any) -> Tensor:
        types, matrices = map(self._operand, operands[:2])
        # PyTorch's own indexing refuses a bad type, and counts a negative one from the end.
        types = torch.arange(len(matrices), device="cpu")[types.flatten().long().cpu()]
        pairs = self._graphs.pairs(self._state, types, matrices.shape[2])
        on_pairs = _OnPairs(self._operands, torch.from_numpy(pairs.rows).to(self._device))
        inner = Evaluation(pairs.gathering, self._dtype, on_pairs, self._graphs, self._has_gradient)
        return pairs.multiplied(inner.result(operands[2]).to(self._dtype), matrices)

    def _kept(self, seed: Any, probability: Any, heads: tuple[int, ...]) -> Tensor:
        """Return which edges and heads a dropout keeps."""
        is_dropped = ir.apply(Op.LESS, ir.draws(seed, tuple(heads)), probability)
        reuse = Reuse.of(self._state.shape, self._state.nnz)
        return self._value(lowered(ir.cast(is_dropped, Kind.REAL), reuse, False).root) == 0

    def _launched(self, kernel: Kernel) -> Tensor:
        if kernel.kind == "typed":
            return self._typed(*kernel.operands)
        if kernel.kind == "spmm":
            return self._spmm(kernel.how, *kernel.operands)
        state, operands = self._state, list(map(self._operand, kernel.operands))
        if kernel.kind == "edge_softmax":
            return apply(EdgeSoftmax(), state, state.nnz, *operands)
        if kernel.kind == "attention":
            Q, K, att, slope, V, seed, dropout = operands
            op = Attention(slope is not None, 1.0 if slope is None else slope, float(dropout or 0))
            if seed is not None and on_gpu(V):  # whose attention takes a mask, and no seed
                kept = self._kept(kernel.operands[-2], kernel.operands[-1], V.shape[1:-1])
                return apply(op, state, state.shape[0], Q, K, V, att, None, None, kept)
            seed = None if seed is None else torch.tensor(int(seed))
            return apply(op, state, state.shape[0], Q, K, V, att, None, seed, None)
        values = [each if isinstance(each, Tensor) else np.asarray(each) for each in operands]
        roots, leaves = _on_leaves(kernel, tuple([each.dtype for each in values]))
        given, reuse = dict(zip(leaves, values, strict=True)), Reuse.of(state.shape, state.nnz)
        program, tensors = program_of(roots, kernel.how, given, given, reuse)
        length = state.nnz if kernel.how == "edges" else state.shape[0]
        return apply(program, state, length, *tensors)


@functools.lru_cache(maxsize=2048)
def _reads_results(node: Node) -> bool:
    return any(leaf is DEGREES or isinstance(leaf.detail.name, Kernel) for leaf in leaves_of(node))
