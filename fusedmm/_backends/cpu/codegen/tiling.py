"""Cuts a pass along the first feature axis, where each part of the result needs only its own."""

import dataclasses
import math
from typing import NamedTuple

from fusedmm._ir import expression as ir
from fusedmm._ir.expression import SHARED, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.passes import Pass, changed_results
from fusedmm._ir.views import contiguous, strided


class Tile(NamedTuple):
    """Groups `first` to `end`, out of `groups` along the first axis of the result and of `cut`."""

    work: Pass
    first: int
    end: int
    groups: int
    cut: frozenset[int]  # inputs


def _follows_first_axis(node: Node) -> bool:
    """Return whether each part of a view comes from the same part of its argument."""
    (inner,), (shape, strides, offset) = node.args, node.detail
    if node.detail == contiguous(shape) and node.size == inner.size:
        return True
    reaches = [stride * (n - 1) for n, stride in zip(shape[1:], strides[1:], strict=True)]
    step = inner.size // shape[0]
    return bool(
        inner.shape[:1] == shape[:1]
        and strides[0] == step
        and offset + sum(reach for reach in reaches if reach < 0) >= 0
        and offset + sum(reach for reach in reaches if reach > 0) < step
    )


def _nodes_to_cut(work: Pass) -> set[Node] | None:
    """Return the nodes that a tile takes only part of, or None if the pass cannot be tiled."""
    cut, whole = set(work.roots) - set(work.checks), set(work.checks)
    for node in reversed(ir.in_order(work.roots)):
        if node in whole:
            if node in cut or (node.op in (Op.SUM, Op.MAX) and node.side != SHARED):
                return None  # each tile would need all the features
            whole.update(node.args)
        elif not node.shape or node.op in (Op.ASSEMBLE, Op.TAKE, Op.PRODUCT):
            return None
        elif node.op is Op.VIEW and node.detail.strides[0] == 0:
            whole.update(node.args)
        elif (node.op is Op.VIEW and not _follows_first_axis(node)) or (
            node.op in (Op.SUM, Op.MAX) and 0 in node.detail
        ):
            return None
        else:
            cut.update(node.args)
    return cut


def _narrowed(work: Pass, cut: set[Node], taken: int, groups: int) -> Pass:
    changed: dict[Node, Node] = {}
    for node in ir.in_order(work.roots):
        args = [changed[arg] for arg in node.args]
        if node not in cut:
            changed[node] = node
            continue
        shape = (node.shape[0] // groups * taken, *node.shape[1:])
        if node.op is Op.VIEW:
            changed[node] = ir.view(args[0], strided(shape, *node.detail[1:]))
        else:
            changed[node] = node.with_args(args, shape)
    inputs = tuple(changed[leaf] for leaf in work.inputs)
    return dataclasses.replace(work, inputs=inputs, results=changed_results(work.results, changed))


def tiles_of(work: Pass, feature_tile: int) -> list[Tile]:
    """Cut a pass into tiles of about this many features, or none if it is to run whole."""
    cut = _nodes_to_cut(work) if feature_tile and not work.keeps_residual else None
    if not cut:
        return []
    groups = math.gcd(*(node.shape[0] for node in cut))
    widest = max(node.size for node in cut if node.side != SHARED or node in work.roots)
    taken = max(feature_tile // (widest // groups), 1)
    inputs = frozenset(k for k, leaf in enumerate(work.inputs) if leaf in cut)
    ranges = [(first, min(first + taken, groups)) for first in range(0, groups, taken)]
    passes = {n: _narrowed(work, cut, n, groups) for n in {end - first for first, end in ranges}}
    return [Tile(passes[b - a], a, b, groups, inputs) for a, b in ranges] if taken < groups else []
