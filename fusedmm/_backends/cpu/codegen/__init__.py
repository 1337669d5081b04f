"""From an edge function's passes to compiled stages in the driver's loop.

``fusion`` groups a pass into stages that each loop over a block of edges. ``loops`` and ``library``
write their C, ``compiler`` builds it and ``cache`` keeps it. ``execution`` runs each pass from the
driver, or in NumPy if there is no compiler. ``requests`` is the way in.
"""
