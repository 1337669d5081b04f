"""Gives each vertex a vector or a position, and scores how well those predict its classes.

``functions``   `embed`: checks its arguments, and picks the method
``layouts``     the same for `layout`
``arguments``   the checks that the two share
``spectral``    the spectral model
``training``    the models that train by sampled forces
``neighbours``  the neighbour embedding of UMAP and of the student_t layout
``pictures``    where that starts, and how its components are set apart
``multilevel``  the multilevel force layout
``coarsening``  the ever smaller graphs that it places in turn
``packing``     sets a layout's components side by side
``classes``     scores an embedding by classifying its vertices
"""
