"""A vector or a position for each vertex, and how well those predict its classes."""

from .functions import embed, layout  # where release 0.1's pickles look for them

__all__ = ["embed", "layout"]
