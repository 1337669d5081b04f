"""Turns an edge function's passes into compiled stages, which run in the driver's loop.

Running
    ``requests``       the way in: runs a traced function, forward or backward
    ``execution``      runs each pass from the driver, or in NumPy if there is no compiler
    ``tiling``         cuts a pass into tiles of features
    ``column_blocks``  runs a pass over a plan's blocks of columns
Planning the loops
    ``target``         the instruction set and the element type
    ``lowering``       rewrites matrix products as sums, and moves views toward the leaves
    ``fusion``         groups a pass into stages that each loop over a block of edges
    ``stages``         chooses a stage's axes and lanes
Writing and building the C
    ``formulas``       writes each element-wise operation
    ``nest``           writes loop headers, loads and stores
    ``loops``          writes the loops of each kind of stage
    ``library``        writes the whole source file
    ``compiler``       compiles and loads it
    ``cache``          stores compiled libraries on disk
"""
