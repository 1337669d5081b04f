"""The front end behind ``torch.compile(model, backend="fusedmm")``.

Dynamo hands it a graph of PyTorch's calls. It finds each stretch that gathers rows by index
tensors, works on each edge by itself, and then scatters or keeps the result, and puts one call of
the fusion compiler in its place. The rest of the graph runs as it was written, and autograd sees
ordinary operations, so derivatives of any order work.

    ``calls``        the graph's nodes, with their results' shapes
    ``indexing``     the spellings of a gather and of a scatter
    ``steps``        the calls that work on each edge, and how the rules read them
    ``analysis``     finds the steps, and what keeps their work from being moved
    ``selection``    chooses what is stored and what is fused, by the rules in ``costs``
    ``expressions``  builds a stretch's expression
    ``rewriting``    writes the new graph, which calls ``execution``
    ``subgraphs``    checkpoints and custom functions, which Dynamo nests in a graph
    ``backend``      keeps a new graph for each set of widths and sizes
    ``records``      says what became of each stretch
"""
