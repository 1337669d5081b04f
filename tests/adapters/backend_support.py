"""Holds a model under the back end of ``torch.compile`` to eager PyTorch."""

import copy

import torch
from torch.testing import assert_close

import fusedmm.torch as ft


def compiled(model, dynamic=None, **options):
    torch.compiler.reset()
    return torch.compile(
        model, backend="fusedmm", dynamic=dynamic, options={"force": True} | options
    )


def derivatives(model, arguments, order=2):
    """Return the results, and so many orders of derivatives of a loss that is made of them."""
    tensors = [*arguments, *(model.parameters() if isinstance(model, torch.nn.Module) else ())]
    leaves = [each for each in tensors if torch.is_tensor(each) and each.requires_grad]
    results = model(*arguments)
    found = [[results] if torch.is_tensor(results) else list(results)]
    for _ in range(order):
        terms = [t.sin().sum() for t in found[-1] if t is not None and t.requires_grad]
        if not terms:
            break
        gradients = torch.autograd.grad(
            sum(terms), leaves, create_graph=True, materialize_grads=True
        )
        found.append(list(gradients))
    return found


def same_as_eager(model, *arguments, order=2, dynamic=None, **options):
    """Assert that results and derivatives agree in float64, and return `explain`'s records."""
    ours = compiled(copy.deepcopy(model), dynamic, **options)
    assert_close(derivatives(ours, arguments, order), derivatives(model, arguments, order))
    return ft.explain(ours, *arguments)
