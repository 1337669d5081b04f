"""An edge function as an expression graph, and what can be done with one on any device.

1. ``tracing`` calls the function on stand-ins, at every call, and gets an ``expression``. Equal
   expressions are the same object, so the rest happens once. ``call`` is the way in.
2. ``products`` moves matrix products toward the vertices, and ``gradients`` differentiates.
3. ``program`` cuts the expression into passes: over the rows, the columns, then the edges.

A back end turns each pass into code. ``interpreter`` and ``blockwise`` run one in NumPy.
"""
