"""Gives each vertex a vector or a position, and scores how well those predict its classes.

``functions``   `embed` and `layout`: checks their arguments, and picks the method
``spectral``    the spectral model
``training``    the models that train by sampled forces
``multilevel``  the multilevel force layout
``coarsening``  the ever smaller graphs that it places in turn
``packing``     sets a layout's components side by side
``classes``     scores an embedding by classifying its vertices
"""
