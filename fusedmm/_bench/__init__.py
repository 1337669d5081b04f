"""Times the kernels beside other libraries, for ``fusedmm bench`` and the benchmark suite.

``inputs``  generates matrices and features
``works``   makes fusedmm's calls, and the loop that limits their speed
``peers``   makes the same calls in SciPy, MKL, PyTorch and DGL
``report``  times them all, and formats the table
"""
