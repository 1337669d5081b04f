"""What every layer above shares: plain CSR, dense operands, dtypes, patterns and threads.

Operands
    ``sparse``      the CSR matrix that the kernels read
    ``conversion``  converts SciPy's, CuPy's and PyTorch's sparse matrices to it
    ``stored``      a SciPy matrix that a product reads in its own format
    ``dense``       checks dense operands, scalars and outputs
    ``tensors``     views PyTorch's tensors as arrays, and the reverse
    ``devices``     finds the operands that are on a GPU
    ``dtypes``      chooses the dtype that a call computes and returns
Options
    ``pattern``     the five stages of the fused kernel
    ``schedule``    the sizes of tiles and blocks
The machine
    ``system``      all that differs by operating system
    ``threads``     how many threads a call may use
    ``forks``       work that a fork must wait for
    ``memory``      errors for requests that do not fit in memory
    ``cache``       the user's cache on disk
    ``timing``      times several calls in turns
Utilities
    ``aliases``     names for types
    ``caching``     a cached property that is safe across forks
    ``exports``     gives public names their public module
    ``extras``      imports optional dependencies
    ``progress``    the progress bar
"""
