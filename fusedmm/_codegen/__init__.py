"""From a NumPy function of one edge to compiled stages in the engine's loop.

1. ``tracing`` calls the function on stand-ins, at every call, and gets an expression ``graph``.
   Equal graphs are the same object, so the rest happens once.
2. ``products`` moves matrix products toward the vertices, and ``gradients`` differentiates.
3. ``program`` cuts the graph into passes: over the rows, over the columns, then over the edges.
4. ``fusion`` groups a pass into stages that each loop over a block of edges; ``loops`` and
   ``library`` write their C; ``compiler`` builds it and ``cache`` keeps it.
5. ``execution`` runs each pass from the driver or, with no compiler, ``blockwise`` in NumPy.

``call`` and ``requests`` are the way in.
"""
