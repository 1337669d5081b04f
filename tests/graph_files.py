"""What the tests of read_graph compare."""

import scipy.sparse as sp


def edges_of(A, nodes):
    entries = A.tocoo()
    found = {
        (nodes[i], nodes[j]): w
        for i, j, w in zip(entries.row, entries.col, entries.data, strict=True)
    }
    assert (type(A), len(found), A.has_sorted_indices) == (sp.csr_array, A.nnz, True)
    return found


def arcs(text):
    """From "a b 2, b c"."""
    edges = (part.split() for part in text.split(", "))
    return {(u, v): float(weight[0]) if weight else 1 for u, v, *weight in edges}


def both_ways(text):
    return {ends: w for (u, v), w in arcs(text).items() for ends in ((u, v), (v, u))}
