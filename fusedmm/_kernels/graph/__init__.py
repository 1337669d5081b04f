"""These compiled modules run the graph algorithms, on the thread runtime where they are parallel.

training.pyx  Force2Vec's epochs
"""
