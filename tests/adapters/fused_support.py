"""What the tests of `fuse` share."""

import copy

import torch
from tensor_inputs import edges, leaf
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fusedmm.pyg as fp

__all__ = ["check", "edges", "fuse", "leaf", "outcome"]


def fuse(model):
    return fp.fuse(model, force=True)


def outcome(model, *arguments, **options):
    results = [t for t in tree_leaves(model(*arguments, **options)) if t is not None]
    given = tree_leaves((arguments, options, list(model.parameters())))
    leaves = [t for t in given if getattr(t, "requires_grad", False)]
    loss = sum(t.sin().sum() for t in results if t.is_floating_point())
    return results, torch.autograd.grad(loss, leaves, allow_unused=True)


def check(model, *arguments, reason=None, **options):
    """Hold a fused copy to the model. With a `reason`, it must have run on PyG's code."""
    ours = fuse(copy.deepcopy(model.double()))
    assert_close(outcome(ours, *arguments, **options), outcome(model, *arguments, **options))
    for record in fp.report(ours):
        assert record.fused == (reason is None), record
        assert (reason or "") in record.reason
    return ours
