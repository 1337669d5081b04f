"""Mini-batches and negative edges for PyG, with no need of pyg-lib or torch-sparse.

``loaders``    PyG's two loaders, with our sampler plugged in
``sampler``    grows a batch from its seeds, hop by hop
``relations``  holds the edges of one type, and draws from them
``negatives``  `negative_sampling`
"""
