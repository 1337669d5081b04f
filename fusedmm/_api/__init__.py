"""The public functions and `Plan`: their signatures and docstrings."""
