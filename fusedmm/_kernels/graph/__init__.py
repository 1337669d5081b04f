"""These compiled modules run the graph algorithms, on the thread runtime where they are parallel.

training.pyx     Force2Vec's epochs
forces.pyx       a layout's repulsion and moves; it is built once for each instruction set
sampling.pyx     the draws of neighbour sampling
multilevel.pyx   the matching that coarsens a graph, and the refinement of a partition
communities.pyx  the passes by which `reorder` finds communities
edges.pyx        the numbering of names, and the sort of an edge list into CSR
"""
