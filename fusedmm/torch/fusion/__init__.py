"""The fusion compiler: it turns gathers, work on each edge, and scatters into fused kernels.

It knows PyTorch but not PyG, and is not part of the public interface. A front end, such as
`fusedmm.pyg.fuse`, starts a `recording.Recording` and hands a layer's code deferred tensors.
Whatever is not shown to mean the same runs PyTorch's own code instead.

Capturing
    ``deferred``    tensors that have a shape and a term, but no memory
    ``recording``   follows each call on them, and computes their values when code needs them
    ``frame``       how the rules of ``torch/_rules.py`` read tensors whose first axis is the edges
    ``handlers``    gathers and scatters
Keeping the meaning
    ``writes``      notices a write before it happens
    ``inputs``      keeps the tensors that deferred values read as they were
    ``history``     gives a deferred tensor a place in autograd's graph
    ``bypasses``    refuses a hook that a kernel has passed by
Running
    ``aggregator``  lowers an expression (``_ir/lowering.py``), and decides whether it gets a kernel
    ``evaluation``  runs its kernels, and its work on vertices in PyTorch
    ``graphs``      finds plans and transforms in the graph cache
    ``tally``       what became of a call, in words for the user
"""
