"""These compiled modules run the graph algorithms, on the thread runtime where they are parallel.

training.pyx     Force2Vec's epochs
forces.pyx       a layout's repulsion and moves; it is built once for each instruction set
sampling.pyx     the draws of neighbour sampling, and the places of a batch's vertices
negatives.pyx    the draws of pairs that are no edges
multilevel.pyx   the matching that coarsens a graph, and the refinement of a partition
communities.pyx  the passes by which `reorder` finds communities
fields.pyx       the splitting of a table's text, and the numbering of names
edges.pyx        the sort of an edge list into CSR
"""
