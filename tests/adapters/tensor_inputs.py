"""Random graphs and features as tensors. They need no PyG."""

import torch


def edges(sources=12, targets=12, count=100):
    """Many duplicates and self-loops; the last node on each side is isolated."""
    return torch.stack([torch.randint(size - 1, (count,)) for size in (sources, targets)])


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)
