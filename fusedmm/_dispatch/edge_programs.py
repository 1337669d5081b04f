"""Runs an edge program on tensors, forward and backward."""

from collections.abc import Sequence
from typing import Any

from fusedmm._backends.lookup import backend_for
from fusedmm._core.aliases import Limit
from fusedmm._ir.tracing import CONSTANT_IN_FN
from fusedmm._ops.edge_program import EdgeProgram, Intermediates
from fusedmm._ops.operation import Gradients, Policy
from fusedmm._planning.state import PlanState


def forward(
    op: EdgeProgram, A: PlanState, tensors: Sequence[Any], limit: Limit, keeps_residual: bool
) -> tuple[Any, Intermediates | None]:
    """Return the result, and if asked, what the backward pass needs of this one."""
    backend = backend_for(tensors, limit, Policy.TORCH)
    with backend.working():
        job = op.bind(backend, A, tensors)
        assert job.call is not None
        request = job.call.request(op.element, keeps_residual)
        out = backend.empty(job.shape, op.element)
        stored = backend.run_forward(job, request, job.call.arrays, out)
        result = backend.handed(out)
        if not keeps_residual:
            return result, None
        handed = [result if array is out else backend.handed(array) for array in stored.values()]
        return result, Intermediates(request, list(stored), handed)


def backward(
    op: EdgeProgram,
    A: PlanState,
    tensors: Sequence[Any],
    limit: Limit,
    G: Any,
    residual: Intermediates | None,
    wanted: Sequence[bool],
) -> Gradients:
    """Return the gradient of each wanted operand. One that is zero may be None."""
    residual = residual or forward(op, A, tensors, limit, True)[1]
    assert residual is not None
    backend = backend_for([G], limit, Policy.TORCH)
    with backend.working():
        job = op.bind(backend, A, tensors)
        assert job.call is not None
        stored = {
            node: backend.dense(tensor, CONSTANT_IN_FN)
            for node, tensor in zip(residual.nodes, residual.tensors, strict=True)
        }
        leaves = frozenset(leaf for leaf, wants in zip(op.leaves, wanted, strict=True) if wants)
        request, arrays = residual.request or job.call.request(op.element, True), job.call.arrays
        if residual.request is None:  # so some of its tensors were never filled
            stored = {node: array for node, array in stored.items() if request.stores(node)}
        gradients = backend.run_backward(
            job, request, arrays, stored, backend.dense(G, "G"), leaves
        )
        return [backend.handed(gradients[n]) if n in gradients else None for n in op.leaves]
