"""Prepares the graphs that Dynamo nests in a graph: checkpoints and ``autograd.Function``s."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from ..writes import name_of, written_by
from .analysis import bound
from .calls import Call, calls_of


def _allow_second_derivatives(backward: fx.GraphModule) -> None:
    """Dynamo records a backward pass under ``no_grad``, which would silently cut its derivative."""
    modes = [node for node in backward.graph.nodes if name_of(node.target) == "_set_grad_enabled"]
    if len(modes) >= 2:
        for node in (modes[0], modes[-1]):
            backward.graph.erase_node(node)
        backward.recompile()


def _changed_inputs(body: fx.GraphModule) -> set[int]:
    """Return the places of the inputs that a graph changes, as a batch norm does its counter."""
    calls = bound(calls_of(body.graph))
    written = (each for c in calls for each in written_by(c.function, c.arguments, c.options, Call))
    storages = {storage for call in written for storage in call.storages}
    inputs = (call for call in calls if call.node.op == "placeholder")
    return {
        place
        for place, call in enumerate(inputs)
        if call.storages & storages and not call.has_gradient
    }


def _checkpointed(body: Callable[..., Any], changed: set[int]) -> Callable[..., Any]:
    """Return an ordinary checkpoint. Dynamo's own would draw a dropout's mask again."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(*inputs: Any) -> Any:
        # Dynamo passes a module's buffers as inputs, which a checkpoint would forbid to change.
        held = {place: inputs[place] for place in changed}
        saved = (None if place in held else each for place, each in enumerate(inputs))

        def whole(*others: Any) -> Any:
            return body(*(held.get(place, each) for place, each in enumerate(others)))

        return checkpoint(whole, *saved, use_reentrant=False)

    return run  # type: ignore[no-any-return]


def prepare_subgraphs(
    module: fx.GraphModule, compiled: Callable[[fx.GraphModule], Callable[..., Any]]
) -> None:
    """Give the subgraphs their meaning in eager PyTorch, with each checkpoint's `compiled`."""
    for node in module.graph.nodes:
        if name_of(node.target) == "autograd_function_apply":
            _allow_second_derivatives(getattr(module, node.args[1].target))
        elif name_of(node.target) == "tag_activation_checkpoint":
            body = getattr(module, node.args[0].target)
            changed = _changed_inputs(body)
            node.target = _checkpointed(compiled(body), changed)
            node.args, node.kwargs = node.args[1:], {}
            module.recompile()
