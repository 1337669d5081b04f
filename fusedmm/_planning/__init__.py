"""Fits the kernel to the matrix.

A plan's inside (state.py) is a structure that plans share (structure.py), with values and choices
of its own. A call on it is one kind of work (strategies.py). On first meeting a work, the plan asks
the device for candidates and picks one (choosing.py), by a cost model (model.py) over the matrix's
features (features.py). It then builds that one's layout (layouts.py): a list of parts, each a
matrix that an ordinary kernel can walk. records.py and pickling.py hold the stored formats.
"""
