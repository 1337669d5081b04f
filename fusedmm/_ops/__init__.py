"""Defines each operation once, for every device and every array library.

An operation checks its operands, gives its result's shape and dtype, has a reference definition as
an edge function, and may have a derivative rule. A back end runs the reference definition, unless
it has a kernel of its own for the operation.

``operation``      what every operation has
``walk``           a reference definition: an edge function with its operands
``products``       spmm, spmv, edge_dot and sddmm
``stages``         the five-stage fusedmm
``softmax``        the softmax over each row's edges, and its gradient
``attention``      dot-product and additive attention
``spgemm``         the product of two sparse matrices
``edge_function``  a user's function on arrays, which is traced when it is bound
``edge_program``   a function on tensors that has been traced already
"""
