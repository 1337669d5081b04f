"""One definition of each operation, for every device and every array library.

An `Operation` (operation.py) checks its operands, gives its result's shape and dtype, says what it
means as an edge function (walk.py), and may have a derivative rule. A back end runs the meaning,
unless it has a kernel of its own for the operation.
"""
