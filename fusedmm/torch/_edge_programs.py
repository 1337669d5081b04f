"""Makes edge programs of traced expressions, and puts them in the forms that an operator takes."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence

from torch import Tensor

from fusedmm._core.schedule import Schedule
from fusedmm._ir import serialization
from fusedmm._ir.call import element_dtype, read_leaves
from fusedmm._ir.expression import ROW, Node
from fusedmm._ir.gradients import differentiable_leaves
from fusedmm._ir.products import Reuse
from fusedmm._ir.request import Arrays
from fusedmm._ops.edge_program import EdgeProgram, Intermediates

from ._arrays import real_dtype, wants_gradient
from ._plain import as_tensor


def program_of(
    roots: tuple[Node, ...],
    how: str,
    given: Mapping[Node, object],
    arrays: Arrays,
    reuse: Reuse,
    schedule: Schedule | None = None,
) -> tuple[EdgeProgram, list[Tensor]]:
    """Return an expression's program and its operands.

    The leaves that were `given` a tensor are the operands. The others take their `arrays`.
    """
    read, differentiable = read_leaves(roots), differentiable_leaves(roots)
    tensors, constants = {}, {}
    for leaf, value in given.items():
        if isinstance(value, Tensor):
            is_only_compared = leaf not in differentiable and leaf in read
            tensors[leaf] = value.detach() if is_only_compared else value  # None, as in PyTorch
        elif leaf in read:
            constants[leaf] = arrays[leaf]
    if constants and wants_gradient(*tensors.values()):  # PyTorch cannot notice a change to these
        constants = {leaf: array.astype(array.dtype) for leaf, array in constants.items()}
    leaves = tuple(tensors)
    element = element_dtype(roots, tuple(given), leaves)
    return EdgeProgram(roots, how, leaves, element, reuse, constants, schedule), [*tensors.values()]


def as_arguments(op: EdgeProgram) -> tuple[str, list[Tensor]]:
    """Return the program as text, and its constants as the tensors that follow its operands.

    The text is the whole program, so a compiled graph that PyTorch caches on disk stays right.
    """
    fields = {
        "nodes": serialization.as_lists([*op.roots, *op.leaves, *op.constants]),
        "how": op.how,
        "element": serialization.dtype_text(op.element),
        "reuse": op.reuse,
        "schedule": op.schedule and dataclasses.asdict(op.schedule),
    }
    return json.dumps(fields, separators=(",", ":")), list(map(as_tensor, op.constants.values()))


@functools.lru_cache(maxsize=256)
def parsed(text: str) -> EdgeProgram:
    """Return the program that `as_arguments` wrote, with an operand for every leaf."""
    fields = json.loads(text)
    nodes, count = serialization.from_lists(fields["nodes"]), 2 if fields["how"] == "softmax" else 1
    element, reuse = serialization.dtype_from(fields["element"]), Reuse(*fields["reuse"])
    schedule = fields["schedule"] and Schedule(**fields["schedule"])
    return EdgeProgram(nodes[:count], fields["how"], nodes[count:], element, reuse, {}, schedule)


def empty_for(node: Node, op: EdgeProgram, result: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """Return an unfilled tensor for one of the program's possible intermediates."""
    if node.side == ROW and op.how != "edges":
        like = result
    else:
        like = next(t for n, t in zip(op.leaves, operands, strict=True) if n.side == node.side)
    return result.new_empty((like.shape[0], *node.shape), dtype=real_dtype(result.dtype))


def as_outputs(
    op: EdgeProgram, residual: Intermediates, like: Tensor, operands: Sequence[Tensor]
) -> list[Tensor]:
    """Return a tensor for the result and each possible intermediate. `like` has the result's shape.

    An operator's shapes cannot depend on values, as the choice of intermediates does. So those
    that this call did not store are left unfilled.
    """
    stored = dict(zip(residual.nodes, residual.tensors, strict=True))
    result, *nodes = op.possible_intermediates()
    outputs = [stored[result] if result in stored else like.new_empty(0)]
    for node in nodes:
        tensor = stored[node] if node in stored else empty_for(node, op, like, operands)
        # The rows and the columns may share a term, but an operator's outputs share no memory.
        outputs.append(tensor.clone() if any(tensor is each for each in outputs) else tensor)
    return outputs


def from_outputs(op: EdgeProgram, outputs: Sequence[Tensor]) -> Intermediates:
    """Return the intermediates among an operator's outputs. Only a softmax needs the result."""
    first = 0 if op.how == "softmax" else 1
    return Intermediates(None, op.possible_intermediates()[first:], outputs[first:])


def winners_in(residual: Intermediates | None) -> Tensor | None:
    """Return the winning edges that a maximum or a minimum stored, if it did."""
    pairs = zip(residual.nodes, residual.tensors, strict=True) if residual else ()
    return next((t for node, t in pairs if not node.args and node.detail.name == "residual"), None)
