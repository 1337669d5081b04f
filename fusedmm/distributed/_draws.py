"""Gives each rank random numbers of its own, though all ranks were seeded alike."""

import contextlib
from collections.abc import Iterator

import torch

from fusedmm.torch import _compat


def _generators() -> list[torch.Generator]:
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def new_seed() -> int:
    """Draw a seed from PyTorch's generator."""
    with _compat.no_torch_function():
        return int(torch.randint(2**62, (), device="cpu"))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from this seed, and afterwards put PyTorch's generators back as they were.

    So the ranks' generators stay in step, and a checkpoint that repeats the block draws alike.
    """
    states = [(generator, generator.get_state()) for generator in _generators()]
    for generator, _ in states:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
