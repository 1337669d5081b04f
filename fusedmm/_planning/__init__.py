"""Fits the kernel to the matrix.

A call on a plan is one kind of work (strategies.py). On first meeting it, the plan's planner
(planner.py) ranks strategies by a cost model (model.py) over the matrix's features (features.py)
and the caches' sizes, and builds the best one's layout (layouts.py): a list of parts, each a matrix
that an ordinary kernel can walk. The tuner (tuner.py) measures instead, and keeps what it finds on
disk (records.py). written.py runs the kernels that an agent wrote, and report.py says all this in
words.
"""
