"""Graph networks in plain PyTorch, written with indexing and ``index_add`` as their papers have it.

Nothing here knows of fusedmm. ``torch.compile(model, backend="fusedmm")`` fuses each of them.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def summed(messages: Tensor, index: Tensor, count: int) -> Tensor:
    """Add up the messages that have the same index."""
    return messages.new_zeros(count, *messages.shape[1:]).index_add_(0, index, messages)


def mlp(*widths: int, activation: type[nn.Module] = nn.SiLU) -> nn.Sequential:
    """Return linear layers of these widths, with an activation between each two."""
    layers: list[nn.Module] = []
    for k in range(len(widths) - 1):
        layers += [nn.Linear(widths[k], widths[k + 1]), activation()]
    return nn.Sequential(*layers[:-1])


class EGNNLayer(nn.Module):
    """An equivariant layer, after Satorras, Hoogeboom and Welling (2021)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.message = nn.Sequential(mlp(2 * width + 1, width, width), nn.SiLU())
        self.pull, self.update = mlp(width, width, 1), mlp(2 * width, width, width)

    def forward(self, h: Tensor, pos: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        src, dst = edge_index
        offset = pos[dst] - pos[src]
        m = self.message(torch.cat([h[dst], h[src], (offset**2).sum(1, keepdim=True)], 1))
        degree = summed(torch.ones_like(offset), dst, len(h)).clamp(min=1)
        pos = pos + summed(offset * self.pull(m), dst, len(h)) / degree
        return h + self.update(torch.cat([h, summed(m, dst, len(h))], 1)), pos


class GatedGCNLayer(nn.Module):
    """A residual gated layer with edge features, after Bresson and Laurent (2017)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.own, self.other, self.edge, self.source, self.target = (
            nn.Linear(width, width) for _ in range(5)
        )

    def forward(self, h: Tensor, e: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        src, dst = edge_index
        score = self.edge(e) + self.source(h)[src] + self.target(h)[dst]
        gate = score.sigmoid()
        mean = summed(gate * self.other(h)[src], dst, len(h)) / (summed(gate, dst, len(h)) + 1e-6)
        return h + F.relu(self.own(h) + mean), e + F.relu(score)


class GATLayer(nn.Module):
    """Graph attention with a softmax written by hand, after Veličković and others (2018)."""

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.linear = heads, nn.Linear(width, width, bias=False)
        self.left, self.right = (
            nn.Parameter(torch.randn(heads, width // heads) / width**0.5) for _ in range(2)
        )

    def forward(self, h: Tensor, edge_index: Tensor) -> Tensor:
        src, dst = edge_index
        z = self.linear(h).view(len(h), self.heads, -1)
        score = F.leaky_relu((z * self.left).sum(-1)[src] + (z * self.right).sum(-1)[dst], 0.2)
        top = score.new_zeros(len(h), self.heads).scatter_reduce(
            0, dst[:, None].expand_as(score), score.detach(), "amax", include_self=False
        )
        power = (score - top[dst]).exp()
        weight = power / summed(power, dst, len(h))[dst]
        return summed(weight[..., None] * z[src], dst, len(h)).flatten(1)


class EdgeConvLayer(nn.Module):
    """A layer of DGCNN, which normalises over all edges, after Wang and others (2019)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(2 * width, width, bias=False), nn.BatchNorm1d(width)

    def forward(self, h: Tensor, edge_index: Tensor) -> Tensor:
        src, dst = edge_index
        m = F.leaky_relu(self.norm(self.linear(torch.cat([h[src] - h[dst], h[dst]], 1))), 0.2)
        index = dst[:, None].expand_as(m)
        return torch.zeros_like(h).scatter_reduce(0, index, m, "amax", include_self=False)


class MeshGraphNetLayer(nn.Module):
    """A step of a mesh simulator, which keeps its edges' values, after Pfaff and others (2021)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.edge, self.vertex = (
            nn.Sequential(
                mlp(parts * width, width, width, width, activation=nn.ReLU), nn.LayerNorm(width)
            )
            for parts in (3, 2)
        )

    def forward(self, h: Tensor, e: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
        src, dst = edge_index
        m = self.edge(torch.cat([h[src], h[dst], e], 1))
        return h + self.vertex(torch.cat([h, summed(m, dst, len(h))], 1)), e + m


class Decoder(nn.Module):
    """Scores pairs by a dot product or, given relations, by DistMult (Yang and others, 2015)."""

    def __init__(self, entities: int, width: int, relations: int = 0) -> None:
        super().__init__()
        self.entity = nn.Embedding(entities, width)
        self.relation = nn.Embedding(relations, width) if relations else None

    def forward(self, head: Tensor, tail: Tensor, kind: Tensor | None = None) -> Tensor:
        if self.relation is None:
            return (self.entity(head) * self.entity(tail)).sum(-1)
        return (self.entity(head) * self.relation(kind) * self.entity(tail)).sum(-1)


class ForceField(nn.Module):
    """Predicts each molecule's energy from its atoms' elements and places."""

    def __init__(self, width: int, gaussians: int = 20, cutoff: float = 5.0) -> None:
        super().__init__()
        self.cutoff, self.element = cutoff, nn.Embedding(10, width)
        self.energy = mlp(width, width // 2, 1)
        self.centres = nn.Buffer(torch.linspace(0, cutoff, gaussians))

    def expanded(self, distance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distances in a Gaussian basis, and a factor that is 0 at the cutoff."""
        spacing = self.cutoff / (len(self.centres) - 1)
        basis = torch.exp(-0.5 * ((distance - self.centres) / spacing) ** 2)
        return basis, 0.5 * (torch.cos(distance * (math.pi / self.cutoff)) + 1)

    def interact(self, h: Tensor, pos: Tensor, edge_index: Tensor) -> Tensor:
        """Return the atoms' features after all layers."""
        raise NotImplementedError

    def forward(self, z: Tensor, pos: Tensor, edge_index: Tensor, batch: Tensor, n: int) -> Tensor:
        h = self.interact(self.element(z), pos, edge_index)
        return summed(self.energy(h), batch, n)[:, 0]


class EGNN(ForceField):
    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__(width)
        self.layers = nn.ModuleList(EGNNLayer(width) for _ in range(depth))

    def interact(self, h: Tensor, pos: Tensor, edge_index: Tensor) -> Tensor:
        for layer in self.layers:
            h, pos = layer(h, pos, edge_index)
        return h


class ShiftedSoftplus(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.softplus(x) - math.log(2)


class SchNet(ForceField):
    """Continuous-filter convolutions, after Schütt and others (2017)."""

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__(width)
        self.filters, self.inputs, self.outputs = (
            nn.ModuleList(mlp(*widths, activation=ShiftedSoftplus) for _ in range(depth))
            for widths in ((len(self.centres), width, width), (width,) * 2, (width,) * 3)
        )

    def interact(self, h: Tensor, pos: Tensor, edge_index: Tensor) -> Tensor:
        src, dst = edge_index
        basis, fade = self.expanded((pos[src] - pos[dst]).norm(dim=1, keepdim=True))
        for filter_of, before, after in zip(self.filters, self.inputs, self.outputs, strict=True):
            h = h + after(summed(before(h)[src] * (filter_of(basis) * fade), dst, len(h)))
        return h


class PaiNNLayer(nn.Module):
    def __init__(self, width: int, gaussians: int) -> None:
        super().__init__()
        self.filter, self.context = nn.Linear(gaussians, 3 * width), mlp(width, width, 3 * width)
        self.mix, self.update = nn.Linear(width, 2 * width, False), mlp(2 * width, width, 3 * width)

    def forward(
        self, s: Tensor, v: Tensor, edge_index: Tensor, basis: Tensor, fade: Tensor, unit: Tensor
    ) -> tuple[Tensor, Tensor]:
        src, dst = edge_index
        scalar, along, kept = (self.filter(basis) * fade * self.context(s)[src]).chunk(3, -1)
        s = s + summed(scalar, dst, len(s))
        v = v + summed(along[:, None] * unit[..., None] + kept[:, None] * v[src], dst, len(s))
        first, second = self.mix(v).chunk(2, -1)
        length = (second.square().sum(1) + 1e-8).sqrt()
        a, b, c = self.update(torch.cat([s, length], -1)).chunk(3, -1)
        return s + a + b * (first * second).sum(1), v + c[:, None] * first


class PaiNN(ForceField):
    """Messages of scalars and vectors, after Schütt, Unke and Gastegger (2021)."""

    def __init__(self, width: int = 64, depth: int = 3) -> None:
        super().__init__(width)
        self.layers = nn.ModuleList(PaiNNLayer(width, len(self.centres)) for _ in range(depth))

    def interact(self, h: Tensor, pos: Tensor, edge_index: Tensor) -> Tensor:
        offset = pos[edge_index[0]] - pos[edge_index[1]]
        distance = offset.norm(dim=1, keepdim=True)
        basis, fade = self.expanded(distance)
        unit, v = offset / distance, h.new_zeros(len(h), 3, h.shape[1])
        for layer in self.layers:
            h, v = layer(h, v, edge_index, basis, fade, unit)
        return h


def molecules(count: int, cutoff: float = 5.0) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return random molecules of 12 to 24 atoms: elements, places, near pairs and molecules."""
    sizes = torch.randint(12, 25, (count,))
    batch = torch.repeat_interleave(sizes)
    steps = F.normalize(torch.randn(len(batch), 3), dim=1) * 1.4  # a chain of bonds, in ångström
    pos = torch.cat([chain.cumsum(0) for chain in steps.split(sizes.tolist())])
    is_near = (torch.cdist(pos, pos) < cutoff) & (batch[:, None] == batch)
    edge_index = is_near.fill_diagonal_(False).nonzero().T.flip(0).contiguous()
    return torch.randint(1, 10, batch.shape), pos, edge_index, batch
