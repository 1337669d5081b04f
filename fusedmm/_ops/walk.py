"""Holds an operation's reference definition, which is an edge function with its operands."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusedmm._core.aliases import DType
from fusedmm._core.dtypes import FLOAT64
from fusedmm._ir.call import TracedCall
from fusedmm._ir.expression import SHARED, Node
from fusedmm._ir.products import Reuse
from fusedmm._ir.request import Arrays, Request

Places = dict[Node, int]  # each leaf's operand

_MOST_TRACES = 256
_traces: dict[Any, tuple[Request, Places, Arrays]] = {}


class Walk(NamedTuple):
    """``fn(*options, *operands)`` on each edge, reduced `how`.

    `fn` depends on nothing else, so its trace is kept. The operands begin with the operation's, in
    order. Each is a side, with an array, with None, or with a walk whose result it is.
    """

    fn: Callable[..., Any]
    how: str
    operands: Sequence[tuple[int, Any]]
    options: tuple[Any, ...] = ()

    def traced(
        self, A: Any, element: DType, keeps_residual: bool
    ) -> tuple[Request, Places, Arrays]:
        """Return the cached trace. Inner walks must have been replaced by their results."""
        # An edge function's integers are signed.
        arrays = [
            a.astype(FLOAT64) if a is not None and a.dtype == np.uint64 else a
            for _, a in self.operands
        ]
        forms = tuple(
            None if a is None else (side, a.dtype, a.shape[side != SHARED :])
            for (side, _), a in zip(self.operands, arrays, strict=True)
        )
        key = (
            self.fn,
            self.how,
            self.options,
            forms,
            element,
            Reuse.of(A.shape, A.nnz),
            keeps_residual,
        )
        if (found := _traces.get(key)) is None:
            if len(_traces) >= _MOST_TRACES:
                _traces.clear()
            found = _traces[key] = self._trace(A, arrays, element, keeps_residual)
        request, places, constants = found
        return request, places, constants | {leaf: arrays[k] for leaf, k in places.items()}

    def _trace(
        self, A: Any, arrays: list[Any], element: DType, keeps_residual: bool
    ) -> tuple[Request, Places, Arrays]:
        def fn(*tracers: Any) -> Any:
            present = iter(tracers)
            return self.fn(*self.options, *(None if a is None else next(present) for a in arrays))

        # By number, so that one array in two places makes two leaves.
        numbered = [(s, [k]) for k, (s, a) in enumerate(self.operands) if a is not None]
        call = TracedCall(A, fn, numbered, self.how, lambda given, _: arrays[given[0]])
        given: dict[Node, Any] = call.trace.given
        places = {leaf: given[leaf][0] for leaf in call.arrays if given[leaf]}
        constants = {leaf: array for leaf, array in call.arrays.items() if leaf not in places}
        return call.request(element, keeps_residual), places, constants
