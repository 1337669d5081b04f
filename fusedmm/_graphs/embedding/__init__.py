"""A vector or a position for each vertex, and how well those predict its classes."""
