"""A rank's part of a graph, which runs each operation on its own rows and the remote ones."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fusedmm._core.aliases import Array
from fusedmm._core.forks import between_forks
from fusedmm._core.sparse import from_coordinates
from fusedmm._ops.operation import Operation
from fusedmm._ops.products import SpMM
from fusedmm._planning.state import PlanState
from fusedmm.torch import _plain
from fusedmm.torch._arrays import dense_tensor
from fusedmm.torch._handles import TRANSFORMS, Distributed
from fusedmm.torch._loops import normalised_graph
from fusedmm.torch._operators import apply

from . import _draws, _models
from ._counts import within
from ._halo import Halo, Sum, exchanged, naming_lost_ranks
from ._norms import WholeBatches
from ._product import Blocks, blocks_of, product
from ._shards import Shard
from ._tracking import Mark


class DistributedGraph(Distributed):
    """One rank's part of a graph, made by `distribute` or `load_shard`.

    It stands in a plan's place in `fusedmm.torch` and `fusedmm.pyg`. Operands and results have a
    row for each of `vertices`, or for each of `edges`.

    Attributes
    ----------
    vertices : Tensor of int64
        The ids of this rank's vertices, in their local order, which is rising.
    edges : Tensor of int64
        The places of this rank's edges in the whole graph's edge order, rising. They are the edges
        in its vertices' rows.
    """

    def __init__(self, shard: Shard, has_values: bool, group: "dist.ProcessGroup | None") -> None:
        self.vertices, self.edges = torch.tensor(shard.vertices), torch.tensor(shard.edges)
        self.vertex_count, self.has_values = len(shard.vertices), has_values
        self._halo, self.rank = Halo(shard, group), dist.get_rank(group)
        Distributed.is_in_use = True
        shape = self.vertex_count, self.vertex_count + sum(self._halo.received)
        self.state = PlanState.copy_of(
            from_coordinates(shape, shard.rows, shard.columns, shard.values)
        )
        self._derived: dict[tuple[str, torch.dtype], DistributedGraph] = {}

    def explain(self) -> str:
        """Say how many rows this rank sends and receives for each column-side operand."""
        halo = self._halo
        lines = [
            f"rank {dist.get_rank(halo.group)} of {len(halo.sent)}: {self.vertex_count:,} vertices "
            f"and {self.state.nnz:,} edges",
            f"sends {sum(halo.sent):,} rows and receives {sum(halo.received):,}",
        ]
        for rank, counts in enumerate(zip(halo.sent, halo.received, strict=True)):
            if any(counts):
                lines.append("  rank {}: {:,} sent, {:,} received".format(rank, *counts))
        return "\n".join(lines)

    def whole_batches(self) -> WholeBatches:
        """Return a context in which a norm takes its statistics over the vertices of all ranks.

        That is a batch norm, or one of PyG's norms over a graph, such as its ``LayerNorm``. Those
        in the call of a fused model or layer do so by themselves; this is for any other.
        """
        return WholeBatches(self)

    def local(self) -> contextlib.AbstractContextManager[None]:
        """Return a context for work that is meant to see only this rank's vertices or edges.

        Elsewhere in a fused model's call, a sum or a maximum over them raises an error. Within the
        context it does not, and norms take their statistics from this rank alone.
        """
        return within("is_local")

    def own_draws(self) -> contextlib.AbstractContextManager[None]:
        return _draws.seeded(_draws.new_seed() + self.rank)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def check_model_of(self, layer: torch.nn.Module) -> None:
        _models.check_norms_are_whole(layer)

    def run_layer(
        self,
        layer: torch.nn.Module,
        forward: Callable[..., Any],
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> Any:
        with between_forks():
            from . import _layers  # only now, as it needs PyG

        return _layers.run(layer, self, forward, arguments, options)

    def run_model(
        self, forward: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        return _models.run_model(self, forward, arguments, options)

    def noted(self, result: Tensor) -> Tensor:
        if tracking := _models.current_tracking():
            tracking.mark(result, Mark(0))
        return result

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"a DistributedGraph has no {name!r}; it is no tensor, and only fusedmm.torch and "
                "the layers of a fused model can read it"
            )

    def __deepcopy__(self, memo: dict[int, object]) -> "DistributedGraph":
        return self  # it never changes, and a layer may have cached it

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a DistributedGraph belongs to its process; expected save_shards to store it"
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def apply(self, op: Operation, length: int, operands: Sequence[Any]) -> Tensor:
        if isinstance(op, SpMM) and self._overlaps(op, *operands):
            X = self._checked(operands[0], "X")
            blocks = self.state.kept((op.weighted, op.reduce, X.dtype), lambda: self._blocks(op, X))
            return self.noted(product(self._halo, blocks, False, X))
        extended: dict[int, Tensor] = {}  # GATv2's keys are its values, and travel once
        local_operands = list(operands)
        for k, (name, operand) in enumerate(zip(op.names, operands, strict=False)):
            if name in op.column_names and operand is not None:
                if id(operand) not in extended:
                    extended[id(operand)] = self.extended(operand, name)
                local_operands[k] = extended[id(operand)]
        return self.noted(apply(op, self.state, length, *local_operands))

    def _overlaps(self, op: SpMM, X: Tensor, values: Tensor | None) -> bool:
        """Return whether the local block can be multiplied while the remote rows travel.

        Half precision would round twice, and a maximum's ties go by the edges' order.
        """
        is_sum = op.reduce in ("sum", "mean") and values is None
        return is_sum and X.dtype in (torch.float32, torch.float64) and not _plain.is_needed(X)

    def _blocks(self, op: SpMM, X: Tensor) -> Blocks:
        state, dtype = self.state, np.float32 if X.dtype == torch.float32 else np.float64
        values: Array = (
            state.data.astype(dtype, casting="same_kind")
            if op.weighted
            else np.ones(state.nnz, dtype)
        )
        if op.reduce == "mean":
            values = (values / np.diff(state.indptr)[state.coordinates()[0]]).astype(dtype)
        return blocks_of(state, values)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def derived(self, transform: str, dtype: torch.dtype) -> "DistributedGraph":
        if (transform, dtype) not in self._derived:
            twin = object.__new__(DistributedGraph)
            vars(twin).update(vars(self), _derived={})
            with torch.inference_mode(False), torch.no_grad():
                if transform == "normalised":
                    twin.state = normalised_graph(self, dtype)
                else:
                    build: Any = TRANSFORMS[transform]
                    twin.state = build(self.state, dtype, has_values=self.has_values)
            self._derived[transform, dtype] = twin
        return self._derived[transform, dtype]

    def _checked(self, rows: Tensor, name: str, dim: int = 0) -> Tensor:
        if dense_tensor(rows, name).ndim == 0 or rows.shape[dim] != self.vertex_count:
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)}; expected a row for each of this rank's "
                f"{self.vertex_count} vertices"
            )
        return rows

    def extended(self, own: Any, name: str, dim: int = 0) -> Tensor:
        own = self._checked(
            _plain.as_tensor(own) if isinstance(own, np.ndarray) else own, name, dim
        )
        with_remote = self.noted(exchanged(self._halo, False, own.movedim(dim, 0)))
        return with_remote.movedim(0, dim) if dim % own.ndim else with_remote

    def returned(self, extended: Tensor) -> Tensor:
        return self.noted(exchanged(self._halo, True, extended))

    def summed(self, own: Tensor) -> Tensor:
        total: Tensor = Sum.apply(self._halo, own)  # type: ignore[no-untyped-call]
        return total

    def highest(self, number: float) -> float:
        return self.highest_of([number])[0]

    def highest_of(self, numbers: Sequence[float]) -> list[float]:
        """Return the maximum over all ranks of each number."""
        maxima = torch.tensor(numbers, dtype=torch.float64, device=self._halo.device)
        with naming_lost_ranks():
            dist.all_reduce(maxima, dist.ReduceOp.MAX, self._halo.group)
        return maxima.tolist()
