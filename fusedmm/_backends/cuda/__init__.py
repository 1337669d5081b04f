"""The CUDA back end, a second target for edge functions.

Every operation but the sparse product runs by its reference definition, so tracing, vertex passes
and gradients are ``_ir``'s. Only a call with an operand on a GPU imports CuPy.

Running
    ``backend``       the way in
    ``execution``     runs a traced function's steps
    ``mapping``       gives rows to teams of threads
    ``products``      the sparse product
    ``tape``          records a call's launches
    ``replay``        makes a prepared executable of them
Operands
    ``device``        the seam to CuPy and PyTorch
    ``matrices``      a sparse matrix on a GPU
    ``device_plans``  the plan of an ``edge_index`` that lies on a GPU
Writing CUDA
    ``values``        for one edge's values
    ``reductions``    for the sums within one edge
    ``accumulators``  for one row's results
    ``edge_loops``    for the loop over a row's edges
    ``sources``       for a whole pass
Tuning
    ``candidates``    the mappings to choose from
    ``cusparse``      cuSPARSE's products, as candidates
    ``written``       a kernel that a model wrote
    ``timing``        times a call on the device
"""
