"""Random models in plain PyTorch: the random layers' steps, between any gathers and scatters."""

import random

import torch
import torch.nn.functional as F
from random_layers import MODES, STEPS, WIDTH, RandomLayer
from torch import nn
from torch_geometric.utils import scatter


def spread(index, like):
    return index.view(-1, *[1] * (like.ndim - 1)).expand_as(like)


GATHERS = {
    "brackets": lambda x, index: x[index],
    "brackets and a colon": lambda x, index: x[index, :],
    "from the end": lambda x, index: x[index - len(x)],
    "index_select": lambda x, index: x.index_select(0, index),
    "torch.index_select": lambda x, index: torch.index_select(x, dim=-x.ndim, index=index),
    "gather": lambda x, index: x.gather(0, index[:, None].expand(-1, x.shape[1])),
    "gather, repeated": lambda x, index: torch.gather(x, 0, index.unsqueeze(1).repeat(1, WIDTH)),
    "embedding": lambda x, index: F.embedding(index, x),
}


def in_place(x, index, m):
    out = x * 2
    out.index_add_(0, index, m)
    return out


def twice(x, index, m):
    out = torch.zeros_like(x)
    out.index_add_(0, index, m)
    out.scatter_add_(0, spread(index, m), m.sin())
    return out


def reduced(how, include_self, is_blank):
    def reduce(x, index, m):
        out = torch.zeros_like(x) if is_blank else x.cos()
        return out.scatter_reduce(0, spread(index, m), m, how, include_self=include_self)

    return reduce


# Each takes a tensor of the result's shape, the index and the messages.
SUMS = {
    "index_add_": lambda x, index, m: m.new_zeros(x.shape).index_add_(0, index, m),
    "index_add": lambda x, index, m: torch.index_add(x, 0, index, m),
    "in place": in_place,
    "twice": twice,
    "scatter_add": lambda x, index, m: torch.zeros_like(x).scatter_add(0, spread(index, m), m),
    "index_put_": lambda x, index, m: torch.zeros_like(x).index_put_((index,), m, accumulate=True),
    "more axes": lambda x, index, m: (
        m.new_zeros(len(x), 2, WIDTH).index_add_(0, index, m[:, None] * m[:, :2, None]).sum(1)
    ),
    **{
        f"PyG's {how}": lambda x, i, m, how=how: scatter(m, i, 0, len(x), how)
        for how in ("sum", "mean")
    },
    **{
        f"{how}, {include_self=}, {is_blank=}": reduced(how, include_self, is_blank)
        for how in ("sum", "mean")
        for include_self in (False, True)
        for is_blank in (False, True)
    },
}
# Tied extremes may share their gradient in another way, so random models have none of these.
EXTREMES = {
    **{
        f"PyG's {how}": lambda x, i, m, how=how: scatter(m, i, 0, len(x), how)
        for how in ("max", "min")
    },
    **{
        f"{how}, {include_self=}, {is_blank=}": reduced(how, include_self, is_blank)
        for how in ("amax", "amin")
        for include_self in (False, True)
        for is_blank in (False, True)
    },
}


class RandomModel(nn.Module):
    """It returns two scatters, by any of three indices, and now and then the edges' values."""

    def __init__(self, seed):
        super().__init__()
        draw, self.layer = random.Random(seed), RandomLayer(seed)
        self.gathers = [draw.choice(list(GATHERS)) for _ in range(3)]
        self.scatters = [(draw.choice(list(SUMS)), draw.choice([0, 0, 1, 2])) for _ in range(2)]
        self.has_third, self.keeps = draw.random() < 0.3, draw.random() < 0.3

    def forward(self, x, edge_index, e, kind):
        s, ends = self.layer, edge_index.unbind()
        s.x, s.index, s.e, s.kind = x * 1, ends[0], e * 1, kind
        x_i, x_j, x_k = (
            GATHERS[name](s.x, end) for name, end in zip(self.gathers, ends, strict=True)
        )
        values = [s.e * x_k if self.has_third else s.e, x_i, x_j]
        for name, mode, first, second in s.program:
            with MODES[mode]():
                values.append(STEPS[name](s, values[first], values[second]))
        messages = values[-1] + values[-2], values[-1] * x_j
        results = [
            SUMS[name](s.x, ends[end], m)
            for (name, end), m in zip(self.scatters, messages, strict=True)
        ]
        s.x = s.index = s.e = s.kind = None
        return *results, *([values[-2] * 2] if self.keeps else [])
