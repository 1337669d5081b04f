"""The exchange of the remote rows that a rank reads, and its transpose."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._shards import Shard

_HEADER_BYTES, _HEADER_TAG = 160, 1
_host_groups = weakref.WeakKeyDictionary[Any, Any]()


@contextlib.contextmanager
def naming_lost_ranks() -> Iterator[None]:
    """Reword the backend's error for a failed exchange, so that it names the likely causes."""
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            "an exchange with the other ranks failed: one of them has died, has raised an error, "
            f"or has not made the same call. The backend says: {error}"
        ) from error


def carrier_for(device: torch.device, backend_config: str) -> torch.device:
    """Return where a tensor on this device must lie for a group's backends to send it.

    The configuration is as "cpu:gloo,cuda:nccl". gloo sends only from the CPU, whatever it lists.
    """
    backends = dict(pair.split(":") for pair in backend_config.split(","))
    if backends.get(device.type, "gloo") != "gloo":
        return device
    return torch.device("cpu" if "cpu" in backends else next(iter(backends)))


def _host_group(group: Any) -> Any:
    """Return a group of the same ranks that sends from the CPU. All of them must call this.

    To read a header that came through the GPU would make each exchange wait for the device.
    """
    if "cpu:" in dist.get_backend_config(group):
        return group
    if group not in _host_groups:
        ranks, is_part = dist.get_process_group_ranks(group), group is not dist.group.WORLD
        _host_groups[group] = dist.new_group(
            ranks, backend="gloo", use_local_synchronization=is_part
        )
    return _host_groups[group]


class Halo:
    """The rows that one rank sends to each other rank, and receives from it."""

    def __init__(self, shard: Shard, group: "dist.ProcessGroup | None") -> None:
        self.group, self.vertex_count = group, len(shard.vertices)
        self.sent, self.received = shard.sent_counts.tolist(), shard.received_counts.tolist()
        self._sent_rows = {torch.device("cpu"): torch.from_numpy(shard.sent_rows).long()}
        self._peers = dist.get_process_group_ranks(group or dist.group.WORLD)
        self._backend_config = dist.get_backend_config(group)
        self.device = self.carrier(torch.device("cpu"))  # of plain numbers
        self._header_group = _host_group(group or dist.group.WORLD)
        counts = zip(self._peers, self.sent, self.received, strict=True)
        self._neighbours = [peer for peer, sent, received in counts if sent or received]
        self.exchanges = 0

    def carrier(self, device: torch.device) -> torch.device:
        return carrier_for(device, self._backend_config)

    def agree(self, described: str) -> None:
        """Check that the neighbouring ranks describe this exchange alike.

        A backend would pair any send with any receive.
        """
        self.exchanges += 1
        if not self._neighbours:
            return
        header = bytearray(described.encode().ljust(_HEADER_BYTES)[:_HEADER_BYTES])
        sent = torch.frombuffer(header, dtype=torch.uint8)
        arrived = sent.new_empty((len(self._neighbours), _HEADER_BYTES))
        _transfer(
            self._header_group, self._neighbours, arrived, [sent] * len(arrived), _HEADER_TAG
        )()
        for peer, other in zip(self._neighbours, map(bytes, arrived.tolist()), strict=True):
            if other != header:
                raise ValueError(
                    f"rank {dist.get_rank()} exchanges {described}, but rank {peer} exchanges "
                    f"{other.decode(errors='replace').strip()}; expected the same on every rank"
                )

    def sent_rows(self, device: torch.device) -> Tensor:
        if device not in self._sent_rows:
            self._sent_rows[device] = self._sent_rows[torch.device("cpu")].to(device)
        return self._sent_rows[device]

    def start(
        self, rows: Tensor, goes_back: bool, into: Tensor | None = None
    ) -> Callable[[], Tensor]:
        """Send the rows, and return a function that waits for those that come."""
        sent, received = (self.received, self.sent) if goes_back else (self.sent, self.received)
        rows = rows.to(self.carrier(rows.device))
        is_direct = into is not None and into.device == rows.device
        arrived = (
            into
            if is_direct and into is not None
            else rows.new_empty((sum(received), *rows.shape[1:]))
        )
        finish = _transfer(
            self.group,
            self._peers,
            torch.split(arrived, received),
            torch.split(rows.contiguous(), sent),
        )

        def wait() -> Tensor:
            finish()
            return arrived if into is None or is_direct else into.copy_(arrived)

        return wait


def _transfer(
    group: "dist.ProcessGroup | None",
    peers: list[int],
    arriving: Iterable[Tensor],
    leaving: Iterable[Tensor],
    tag: int = 0,
) -> Callable[[], None]:
    """Start to send and receive, and return a function that waits for both."""
    # Receives come first: gloo announces each on the link, where it would wait behind a send.
    transfers = [
        dist.P2POp(transfer, _as_bytes(part), peer, group, tag)
        for transfer, parts in ((dist.irecv, arriving), (dist.isend, leaving))
        for peer, part in zip(peers, parts, strict=True)
        if part.numel()
    ]
    with naming_lost_ranks():
        works = dist.batch_isend_irecv(transfers) if transfers else []

    def finish() -> None:
        with naming_lost_ranks():
            for work in works:
                work.wait()

    return finish


def _as_bytes(contiguous: Tensor) -> Tensor:
    """View a tensor as bytes, since not every backend takes every dtype."""
    return contiguous.detach().view(-1).view(torch.uint8)


def description(rows: Tensor, undone: int | None) -> str:
    """Describe an exchange, for `Halo.agree`.

    `undone` is the number of the exchange whose gradient these rows are, if they are one.
    """
    what = "rows" if undone is None else f"the gradient of exchange {undone}, in rows"
    need = " that need a gradient" if rows.requires_grad and torch.is_grad_enabled() else ""
    return f"{what} of shape {tuple(rows.shape[1:])} and {rows.dtype}{need}"


def exchanged(halo: Halo, is_transposed: bool, X: Tensor, undone: int | None = None) -> Tensor:
    """Append the remote rows to this rank's, or, if transposed, add them back to their owners'."""
    return _Exchange.apply(halo, is_transposed, description(X, undone), X)  # type: ignore[no-any-return, no-untyped-call]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(halo: Halo, is_transposed: bool, described: str, X: Tensor) -> Tensor:
        halo.agree(described)
        sent_rows = halo.sent_rows(X.device)
        if is_transposed:
            wait = halo.start(X[halo.vertex_count :], True)
            local = X[: halo.vertex_count].clone(memory_format=torch.contiguous_format)
            return local.index_add_(0, sent_rows, wait().to(X.device))
        extended = X.new_empty((halo.vertex_count + sum(halo.received), *X.shape[1:]))
        wait = halo.start(X.index_select(0, sent_rows), False, extended[halo.vertex_count :])
        extended[: halo.vertex_count] = X
        wait()
        return extended

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Halo, bool, str, Tensor], output: Tensor) -> None:
        ctx.halo, ctx.is_transposed, *_ = inputs
        ctx.number = ctx.halo.exchanges

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> tuple[None, None, None, Tensor]:
        return None, None, None, exchanged(ctx.halo, not ctx.is_transposed, G, ctx.number)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        return exchanged(ctx.halo, ctx.is_transposed, tangents[-1])


class Sum(torch.autograd.Function):
    """The sum of a tensor over the ranks. Each uses it, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(halo: Halo, local: Tensor) -> Tensor:
        total = local.to(
            halo.carrier(local.device), copy=True, memory_format=torch.contiguous_format
        )
        with naming_lost_ranks():
            dist.all_reduce(total, group=halo.group)
        return total.to(local.device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Halo, Tensor], output: Tensor) -> None:
        ctx.halo = inputs[0]

    @staticmethod
    def backward(ctx: Any, G: Tensor) -> tuple[None, Tensor]:
        return None, Sum.apply(ctx.halo, G)  # type: ignore[no-untyped-call]
