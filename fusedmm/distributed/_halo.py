"""The exchange of the remote rows that a rank reads, and its transpose."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._shards import Shard


@contextlib.contextmanager
def naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "an exchange with the other ranks failed: one of them has died, has raised an error, "
            f"or has not made the same call. The backend says: {error}"
        ) from error


class Halo:
    def __init__(self, shard: Shard, group: Any) -> None:
        self.group, self.own = group, len(shard.vertices)
        self.sent, self.received = shard.sent_counts.tolist(), shard.received_counts.tolist()
        self._sent_rows = {torch.device("cpu"): torch.from_numpy(shard.sent_rows).long()}
        self._peers = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.device = torch.device("cuda" if dist.get_backend(group) == "nccl" else "cpu")

    def sent_rows(self, device: torch.device) -> Tensor:
        if device not in self._sent_rows:
            self._sent_rows[device] = self._sent_rows[torch.device("cpu")].to(device)
        return self._sent_rows[device]

    def start(
        self, rows: Tensor, goes_back: bool, into: Tensor | None = None
    ) -> Callable[[], Tensor]:
        """Send the rows, and return a function that waits for those that come."""
        sent, received = (self.received, self.sent) if goes_back else (self.sent, self.received)
        rows = rows.to(
            self.device if self.device.type == "cuda" and not rows.is_cuda else rows.device
        )
        is_direct = into is not None and into.device == rows.device
        arrived = (
            into
            if is_direct and into is not None
            else rows.new_empty((sum(received), *rows.shape[1:]))
        )
        # Receives come first: gloo announces each on the link, where it would wait behind a send.
        transfers = [
            dist.P2POp(transfer, _as_bytes(part), peer, self.group)
            for transfer, parts in (
                (dist.irecv, torch.split(arrived, received)),
                (dist.isend, torch.split(rows.contiguous(), sent)),
            )
            for peer, part in zip(self._peers, parts, strict=True)
            if part.numel()
        ]
        with naming_lost_ranks():
            works = dist.batch_isend_irecv(transfers) if transfers else []

        def wait() -> Tensor:
            with naming_lost_ranks():
                for work in works:
                    work.wait()
            return arrived if into is None or is_direct else into.copy_(arrived)

        return wait


def _as_bytes(contiguous: Tensor) -> Tensor:
    """Not every backend takes every dtype."""
    return contiguous.detach().view(-1).view(torch.uint8)


class Exchange(torch.autograd.Function):
    """From the own rows to those and the remote ones; or, transposed, the sum the other way."""

    @staticmethod
    def forward(ctx: Any, halo: Halo, is_transposed: bool, X: Tensor) -> Tensor:
        ctx.halo, ctx.is_transposed, sent_rows = halo, is_transposed, halo.sent_rows(X.device)
        if is_transposed:
            wait = halo.start(X[halo.own :], True)
            own = X[: halo.own].clone(memory_format=torch.contiguous_format)
            return own.index_add_(0, sent_rows, wait().to(X.device))
        extended = X.new_empty((halo.own + sum(halo.received), *X.shape[1:]))
        wait = halo.start(X.index_select(0, sent_rows), False, extended[halo.own :])
        extended[: halo.own] = X
        wait()
        return extended

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> Any:
        return None, None, Exchange.apply(ctx.halo, not ctx.is_transposed, G)  # type: ignore[no-untyped-call]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return Exchange.apply(ctx.halo, ctx.is_transposed, tangents[-1])  # type: ignore[no-untyped-call]


class Sum(torch.autograd.Function):
    """Over the ranks. Each uses the sum, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, halo: Halo, own: Tensor) -> Tensor:
        ctx.halo, total = halo, own.clone(memory_format=torch.contiguous_format)
        with naming_lost_ranks():
            dist.all_reduce(total, group=halo.group)
        return total

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> Any:
        return None, Sum.apply(ctx.halo, G)  # type: ignore[no-untyped-call]
