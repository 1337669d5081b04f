"""A vector or a position for each vertex, and how well those predict its classes."""

from .force2vec import embed, layout  # where release 0.1's pickles look for them

__all__ = ["embed", "layout"]
