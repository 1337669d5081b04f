"""Represents an edge function as an expression graph, and transforms it for any device.

The function is traced at every call. Equal expressions are the same object, so all later steps
happen once. A back end then turns each pass into code.

The expression
    ``operations``    the operations that it is made of
    ``expression``    its nodes, and the functions that build them
    ``views``         where the elements of a slice or a broadcast lie
    ``serialization`` writes it as lists, for a custom operator
Tracing
    ``call``          the way in: checks the operands, and traces the function
    ``tracing``       the tracer, which records what the function does
    ``arithmetic``    NumPy's element-wise functions and matrix products on nodes
    ``functions``     NumPy's other functions
    ``indexing``      NumPy's square brackets
    ``unsupported``   the error for what cannot be traced
Rewriting
    ``products``      moves matrix products toward the vertices
    ``slices``        computes only the part of a vector that is read
    ``cancellation``  tests whether such a rewrite would lose digits
    ``gradients``     differentiates in reverse mode
    ``tangents``      differentiates in forward mode, for higher derivatives
    ``lowering``      turns scatters and softmaxes into kernels
    ``patterns``      recognises what a prebuilt kernel computes
    ``kernels``       names the leaves that stand for kernels' results
Running
    ``request``       what a back end is asked to run
    ``program``       cuts it into passes over the rows, the columns and the edges
    ``passes``        describes one pass
    ``blockwise``     runs a pass in NumPy
    ``interpreter``   evaluates nodes in NumPy
"""
