"""The CUDA back end, which starts at backend.py: a second target for edge functions.

Every operation but the sparse product runs by its meaning, so tracing, vertex passes and gradients
are ``_ir``'s. values.py writes the CUDA for one edge, accumulators.py for one row and sources.py
for a whole pass. mapping.py gives rows to threads, and execution.py launches. device.py is the seam
to CuPy and PyTorch. tape.py records a call on a plan, and replay.py makes a prepared executable of
that. Only a call with an operand on a GPU imports CuPy.
"""
