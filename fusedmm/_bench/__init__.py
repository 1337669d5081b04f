"""Times the kernels beside other libraries, for ``fusedmm bench`` and the benchmark suite."""
