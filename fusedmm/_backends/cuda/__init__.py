"""The CUDA back end: a second target of the edge functions' code generator.

Every kernel but the sparse product is an edge function (builtins.py), so tracing, vertex passes and
gradients are ``_codegen``'s. values.py writes the CUDA for one edge, accumulators.py for one row
and sources.py for a whole pass. mapping.py gives rows to threads, and execution.py launches.
device.py is the seam to CuPy and PyTorch. Only a call with an operand on a GPU imports any of this.
"""
