"""The fusion compiler: it turns gathers, work on each edge, and scatters into fused kernels.

It knows PyTorch but not PyG, and is not part of the public interface. It has two front ends.
`fusedmm.pyg.fuse` starts a `recording.Recording` and hands a layer's code deferred tensors. The
back end of ``torch.compile``, in ``dynamo``, rewrites a whole graph once. Whatever is not shown to
mean the same runs PyTorch's own code instead.

Capturing with deferred tensors
    ``deferred``    tensors that have a shape and a term, but no memory
    ``recording``   follows each call on them, and computes their values when code needs them
    ``frame``       how the rules of ``torch/_rules.py`` read tensors whose first axis is the edges
    ``handlers``    gathers, scatters and batch norms
    ``aggregator``  finds the plan for a recorded message
Keeping the meaning
    ``writes``      notices a write before it happens
    ``inputs``      keeps the tensors that deferred values read as they were
    ``history``     gives a deferred tensor a place in autograd's graph
    ``bypasses``    refuses a hook that a kernel has passed by
Shared by both front ends
    ``edges_first`` what the rules need to know of an axis of edges
    ``runner``      chooses how an expression is lowered (``_ir/lowering.py``), and runs it
    ``evaluation``  runs its kernels, and its work on vertices in PyTorch
    ``typed_edges`` multiplies by a matrix for each type of edge
    ``batch_norm``  normalises over all edges, in two passes
    ``graphs``      finds plans and transforms in the graph cache
    ``tally``       what became of a call, in words for the user
    ``report``      prints those as a table
"""
