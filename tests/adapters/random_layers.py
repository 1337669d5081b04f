"""Random message-passing layers, each a short program that follows from its seed.

A program works on a list of tensors with a row for each edge. Its steps include those whose meaning
deferring could change: writes in place, cut gradients, casts, large offsets and grad modes.
"""

import contextlib
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import scatter, softmax

WIDTH = 4


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.view_as(z)

    @staticmethod
    def backward(ctx, G):
        return -G


def own_softmax(layer, a, b):
    score, nodes = (a * b).sum(-1, keepdim=True).tanh(), len(layer.x)
    power = (score - scatter(score.detach(), layer.index, 0, nodes, "max")[layer.index]).exp()
    total = scatter(power, layer.index, 0, nodes)
    return b * (power / (total.detach() if layer.seed % 2 else total)[layer.index])


def assigned(layer, a, b):
    copy = a.clone()
    copy[:, 0] = b[:, 1]
    return copy


def through_a_view(layer, a, b):
    total = a + b
    total[:, :2].mul_(2)
    return total


def after(write):
    """Make a step that reads the layer's tensors, and then writes one of them."""

    def step(layer, a, b):
        result = a + layer.shift + layer.mu
        write(layer)
        return result

    return step


def kept(layer, a, b):
    layer.kept = a * b.sigmoid()
    return layer.kept + 1


def counted(layer, a, b):
    layer.count += 1
    return a


# Each takes the layer and two tensors.
FUSABLE = {
    "add": lambda s, a, b: a + b,
    "subtract": lambda s, a, b: a - b,
    "multiply": lambda s, a, b: a * b.tanh(),
    "divide": lambda s, a, b: a / (1 + b.square()),
    "by a number": lambda s, a, b: a / 3,
    "by a parameter": lambda s, a, b: a / (2 + s.mu.sin()),
    "shift": lambda s, a, b: a - s.mu,
    "offset": lambda s, a, b: s.lin((a + 1e6) - (b + 1e6)),
    "linear": lambda s, a, b: s.lin(a),
    "difference": lambda s, a, b: s.lin(a - b),
    "joined": lambda s, a, b: s.wide(torch.cat([a, b - a], -1)),
    "tanh": lambda s, a, b: a.tanh(),
    "relu": lambda s, a, b: F.relu(a - b),
    "gelu": lambda s, a, b: F.gelu(a),
    "maximum": lambda s, a, b: torch.max(F.relu(a), torch.zeros_like(b)),
    "max of a row": lambda s, a, b: b * F.relu(a).max(1, keepdim=True).values,
    "compared": lambda s, a, b: torch.where(a > s.threshold, a, b),
    "gate": lambda s, a, b: a * (a * b).sum(-1, keepdim=True).sigmoid(),
    "layer norm": lambda s, a, b: F.layer_norm(a + s.mu, (WIDTH,)),
    "frozen norm": lambda s, a, b: s.frozen.eval()(a),
    "softmax": lambda s, a, b: b * softmax(a.tanh().sum(-1, keepdim=True), s.index, None, len(s.x)),
    "own softmax": own_softmax,
    "centred": lambda s, a, b: a - scatter(a, s.index, 0, len(s.x), "mean")[s.index],
    "gathered": lambda s, a, b: a + s.x[s.index],
    "table": lambda s, a, b: a * s.table(s.kind),
    "detach": lambda s, a, b: a.detach() * b,
    "add in place": lambda s, a, b: (a + 1).add_(b),
    "relu in place": lambda s, a, b: F.relu(a + b, inplace=True),
    "view": lambda s, a, b: a.view(-1, 2, 2).transpose(1, 2).reshape(-1, WIDTH),
    "counted": counted,
}
TRICKY = {
    "bfloat16": lambda s, a, b: b + s.e.bfloat16().double(),
    "float32": lambda s, a, b: b * s.e.float().double(),
    "no rule": lambda s, a, b: a.atan(),
    "over the edges": lambda s, a, b: a - a.mean(0),
    "kept": kept,
    "Function": lambda s, a, b: Reversed.apply(a),
    "assigned": assigned,
    "through a view": through_a_view,
    "an earlier value in place": lambda s, a, b: a.mul_(0.5),
    "data in place": lambda s, a, b: (a.data.add_(1), a + b)[1],
    # PyTorch's own gradient of the first call would read the statistics that the second leaves.
    "batch norm": lambda s, a, b: s.norm.eval()(a).detach() + s.norm.train()(a + s.e),
    "renormalised table": lambda s, a, b: s.bounded.weight[s.kind] + s.bounded(s.kind) * a,
    "buffer in place": after(lambda s: s.shift.add_(1)),
    "data assigned": after(lambda s: setattr(s.mu, "data", s.mu.data / 2)),
    "through NumPy": after(lambda s: s.shift.numpy().__imul__(0.5)),
    "vertices in place": after(lambda s: s.x.mul_(0.5)),
}
STEPS = FUSABLE | TRICKY
MODES = {
    "as it is": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
}


class RandomLayer(MessagePassing):
    def __init__(self, seed):
        draw = random.Random(seed)
        super().__init__(draw.choice(["sum", "sum", "mean", "softmax"]))
        self.seed, self.program = seed, []
        for known in range(3, 3 + draw.randint(2, 7)):
            name = draw.choice(list(TRICKY if draw.random() < 0.15 else FUSABLE))
            (mode,) = draw.choices(list(MODES), [16, 2, 1])
            self.program.append(
                (name, mode, draw.randint(known - 2, known - 1), draw.randrange(known))
            )
        self.lin, self.wide = nn.Linear(WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.mu, self.threshold = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))
        self.table, self.bounded = nn.Embedding(3, WIDTH), nn.Embedding(3, WIDTH, max_norm=1.0)
        self.norm, self.frozen = nn.BatchNorm1d(WIDTH), nn.BatchNorm1d(WIDTH)
        self.register_buffer("shift", torch.randn(WIDTH))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, edge_index, e, kind):
        self.x = x * 1
        out = self.propagate(edge_index, x=self.x, e=e * 1, kind=kind) + self.x
        self.x = self.index = self.e = self.kind = None
        return out

    def message(self, x_i, x_j, e, kind, index):
        self.index, self.e, self.kind = index, e, kind
        values = [e, x_i, x_j]
        for name, mode, first, second in self.program:
            with MODES[mode]():
                values.append(STEPS[name](self, values[first], values[second]))
        self.index = self.e = self.kind = None
        return values[-1] + values[-2]
