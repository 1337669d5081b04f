"""Prepares the graphs that Dynamo nests in a graph: checkpoints and ``autograd.Function``s."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from ..writes import name_of


def _allow_second_derivatives(backward: fx.GraphModule) -> None:
    """Dynamo records a backward pass under ``no_grad``, which would silently cut its derivative."""
    modes = [node for node in backward.graph.nodes if name_of(node.target) == "_set_grad_enabled"]
    if len(modes) >= 2:
        for node in (modes[0], modes[-1]):
            backward.graph.erase_node(node)
        backward.recompile()


def _checkpointed(body: Callable[..., Any]) -> Callable[..., Any]:
    """Return an ordinary checkpoint. Dynamo's own would draw a dropout's mask again."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(*inputs: Any) -> Any:
        return checkpoint(body, *inputs, use_reentrant=False)

    return run  # type: ignore[no-any-return]


def prepare_subgraphs(
    module: fx.GraphModule, compiled: Callable[[fx.GraphModule], Callable[..., Any]]
) -> None:
    """Give the subgraphs their meaning in eager PyTorch, with each checkpoint's `compiled`."""
    for node in module.graph.nodes:
        if name_of(node.target) == "autograd_function_apply":
            _allow_second_derivatives(getattr(module, node.args[1].target))
        elif name_of(node.target) == "tag_activation_checkpoint":
            node.target = _checkpointed(compiled(getattr(module, node.args[0].target)))
            node.args, node.kwargs = node.args[1:], {}
            module.recompile()
