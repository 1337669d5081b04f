"""The public functions and `Plan`. A function makes an operation, and hands it to ``_dispatch``.

aggregation.py     spmm, spmv and fusedmm
sampling.py        edge_dot and sddmm
attention.py       edge_softmax, attention and additive_attention
edge_functions.py  aggregate and edgewise, and the marks on their operands
spgemm.py          the product of two sparse matrices
plan.py            plan and Plan; report.py writes the text of ``Plan.explain``
cluster_plan.py    the plan of a Dask array
accelerated.py     accelerate, and its subclasses of SciPy's matrices
"""
