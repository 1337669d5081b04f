"""PyTorch's functions and tensor methods on nodes, with PyTorch's derivatives at the kinks.

A rule takes a frame, then the function's own arguments. It raises `Unsupported` for a call that it
cannot express. Any other error means that PyTorch would refuse the call too.
"""

import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fusedmm._core.dtypes import name_of
from fusedmm._core.tensors import numpy_dtype
from fusedmm._ir import arithmetic, functions
from fusedmm._ir import expression as ir
from fusedmm._ir.arithmetic import as_real, ufunc
from fusedmm._ir.expression import Kind, Node
from fusedmm._ir.indexing import subscript
from fusedmm._ir.operations import Op
from fusedmm._ir.unsupported import untraceable

from ._arrays import FEATURE_DTYPES
from ._frames import Frame

Rule = Callable[..., Any]

RULES: dict[Any, Rule] = {}
VIEWS: set[Rule] = set()  # whose results may share memory with their first argument
PRODUCTS: set[Rule] = set()  # which autocast narrows

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # which PyTorch takes as well
_CONVERTIBLE = (*FEATURE_DTYPES, torch.int64, torch.bool)
_ZERO, _HALF, _ONE = ir.constant(0), ir.constant(0.5), ir.constant(1)
_add, _sub, _mul, _div, _less, _where = (
    functools.partial(ufunc, name)
    for name in ("add", "subtract", "multiply", "divide", "less", "where")
)


def _rule(
    names: str, owners: Sequence[Any] = (torch, Tensor, F), also: set[Rule] | None = None
) -> Callable[[Rule], Rule]:
    """Return a decorator that registers a rule for each of these names that the owners have."""

    def register(rule: Rule) -> Rule:
        for owner, name in itertools.product(owners, names.split()):
            if callable(function := getattr(owner, name, None)):
                RULES[function] = rule
        if also is not None:
            also.add(rule)
        return rule

    return register


@functools.lru_cache(maxsize=1024)
def _mismatch(rule: Rule, count: int, names: tuple[str, ...]) -> str:
    """Return why the rule does not take such arguments, or an empty string."""
    try:
        inspect.signature(rule).bind(*[None] * count, **dict.fromkeys(names))
    except TypeError as error:
        return str(error)
    return ""


def call_rule(rule: Rule, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """Call a rule, unless the call is one of PyTorch's overloads that the rule does not cover."""
    named = options and {_NUMPY_NAMES.get(name, name): value for name, value in options.items()}
    if mismatch := _mismatch(rule, len(arguments), tuple(named)):
        raise untraceable(f"passes unusual arguments ({mismatch})")
    return rule(*arguments, **named)


def _in_order(values: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    if named.keys() - {"input", "other"}:
        raise untraceable(f"passes {' and '.join(named)} to an element-wise function")
    return *values, *(named[key] for key in sorted(named))


def _same_as(name: str, step: int = 1) -> Rule:
    return lambda at, *values, **named: ufunc(name, *at.aligned(*_in_order(values, named)[::step]))


for _name, _spellings in {
    **{name: name for name in ("sqrt", "exp", "log", "log1p", "tanh", "sin", "cos", "erf")},
    "square": "square",
    **{f"logical_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")},
    **{f"bitwise_{name}": f"bitwise_{name} __{name}__" for name in ("and", "or", "xor")},
    "invert": "bitwise_not __invert__",
    "multiply": "mul multiply __mul__ __rmul__",
    "divide": "true_divide __truediv__",
    "negative": "neg negative __neg__",
    "absolute": "abs absolute __abs__",
    "expit": "sigmoid",
    "less": "lt less __lt__",
    "less_equal": "le less_equal __le__",
    "greater": "gt greater __gt__",
    "greater_equal": "ge greater_equal __ge__",
    "equal": "eq __eq__",
    "not_equal": "ne not_equal __ne__",
}.items():
    _rule(_spellings)(_same_as(_name))
_rule("expit", [torch.special])(_same_as("expit"))
_rule("__rsub__")(_same_as("subtract", -1))
_rule("__rtruediv__ __rdiv__")(_same_as("divide", -1))


@_rule("sign")
def _(at: Frame, input: Any) -> Node:
    x = at.node(input)
    if x.kind is not Kind.REAL:
        return x if x.kind is Kind.BOOL else ufunc("sign", x)
    return _where(ufunc("equal", x, x), ufunc("sign", x), _ZERO)  # NumPy's keeps a NaN


def _extremum(name: str, at: Frame, input: Any, other: Any) -> Node:
    node = ufunc(name, *at.aligned(input, other))
    return ir.apply(node.op, *node.args, detail=ir.SHARES_TIES) if node.op is Op(name) else node


for _name in ("maximum", "minimum"):
    _rule(_name)(functools.partial(_extremum, _name))


def _formula(names: str, formula: Callable[..., Node]) -> None:
    """Register a formula of one real argument as the rule for these names."""
    _rule(names)(lambda at, input, inplace=False: formula(as_real(at.node(input))))


def _real(at: Frame, number: Any) -> Node:
    return at.whole(float(number) if isinstance(number, int) else number)


def _exp(x: Node) -> Node:
    return ufunc("exp", x)


def _below(x: Node, bound: Node) -> Node:
    """Return `x` up to the bound and 0 above it, so that a branch not taken stays finite."""
    return _where(_less(bound, x), _ZERO, x)


def _softplus(x: Node, threshold: Node) -> Node:
    return _where(_less(threshold, x), x, ufunc("log1p", _exp(_below(x, threshold))))


def _clamped(x: Node, low: Node | None, high: Node | None) -> Node:
    x = x if low is None else _where(_less(x, low), low, x)
    return x if high is None else _where(_less(high, x), high, x)


def _between(x: Node, low: Node, high: Node) -> Node:
    """Clamp `x`, but with no derivative at the bounds, unlike ``clamp``."""
    return _where(ufunc("less_equal", x, low), low, _where(ufunc("less_equal", high, x), high, x))


def _elu(x: Node, alpha: Node, rate: Node = _ONE) -> Node:
    curve = _sub(_exp(_div(_below(x, _ZERO), rate)), _ONE)
    return _where(_less(_ZERO, x), x, _mul(alpha, curve))


def _hardsigmoid(x: Node) -> Node:
    return _div(_between(_add(x, ir.constant(3)), _ZERO, ir.constant(6)), ir.constant(6))


_SELU_ALPHA, _SELU_SCALE = ir.constant(1.6732632423543772), ir.constant(1.0507009873554805)
_FAR = ir.constant(40)  # beyond which softplus is its argument, in float64 too
_formula("reciprocal", lambda x: _div(_ONE, x))
_formula("rsqrt", lambda x: _div(_ONE, ufunc("sqrt", x)))
_formula("log2", lambda x: _div(ufunc("log", x), ir.constant(math.log(2))))
_formula("log10", lambda x: _div(ufunc("log", x), ir.constant(math.log(10))))
_formula("relu", lambda x: ufunc("maximum", x, _ZERO))
_formula("relu6", lambda x: _between(x, _ZERO, ir.constant(6)))
_formula("selu", lambda x: _mul(_SELU_SCALE, _elu(x, _SELU_ALPHA)))
_formula("silu", lambda x: _mul(x, ufunc("expit", x)))
_formula("mish", lambda x: _mul(x, ufunc("tanh", _softplus(x, _FAR))))
_formula("softsign", lambda x: _div(x, _add(_ONE, ufunc("absolute", x))))
_formula("logsigmoid", lambda x: ufunc("negative", _softplus(ufunc("negative", x), _FAR)))
_formula("hardsigmoid", _hardsigmoid)
_formula("hardswish", lambda x: _mul(x, _hardsigmoid(x)))


@_rule("add __add__ __radd__")
def _(at: Frame, input: Any, other: Any, *, alpha: Any = None) -> Node:
    x, y = at.aligned(input, other)
    return _add(x, y if alpha is None else _mul(at.whole(alpha), y))


@_rule("sub subtract __sub__")
def _(at: Frame, input: Any, other: Any, *, alpha: Any = None) -> Node:
    x, y = at.aligned(input, other)
    return _sub(x, y if alpha is None else _mul(at.whole(alpha), y))


@_rule("div divide")
def _(at: Frame, input: Any, other: Any, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is not None:
        raise untraceable("divides with a rounding_mode")
    return _div(*at.aligned(input, other))


@_rule("addcmul")
def _(at: Frame, input: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Node:
    x, y, z = at.aligned(input, tensor1, tensor2)
    return _add(x, _mul(_mul(at.whole(value), y), z))


@_rule("lerp")
def _(at: Frame, input: Any, end: Any, weight: Any) -> Node:
    x, y, share = at.aligned(input, end, weight)
    return _add(x, _mul(share, _sub(y, x)))


@_rule("pow __pow__")
def _power(at: Frame, input: Any, exponent: Any) -> Node:
    # The short form of x ** 0 is a constant, which would give x no gradient in place of zeros.
    if isinstance(exponent, int | float) and exponent and arithmetic.has_short_form(exponent):
        return arithmetic.fixed_power(at.node(input), exponent)
    base, power = at.aligned(input, exponent)
    if Kind.REAL not in (base.kind, power.kind):
        raise untraceable("takes such a power of integers")
    return ufunc("power", base, power)


_rule("__rpow__")(lambda at, input, other: _power(at, other, input))


@_rule("where", [torch])
def _choice(at: Frame, condition: Any, input: Any, other: Any) -> Node:
    return _where(*at.aligned(condition, input, other))


_rule("where", [Tensor])(lambda at, input, condition, other: _choice(at, condition, input, other))


@_rule("masked_fill")
def _(at: Frame, input: Any, mask: Any, value: Any) -> Node:
    at.dtype = input.dtype if isinstance(input, Tensor) else None
    test, filler, x = at.aligned(mask, value, input)
    if filler.kind > x.kind:
        raise untraceable("fills a tensor with a wider kind of number")
    return _where(test, filler, x)


@_rule("clamp clip clamp_min")
def _clamp(at: Frame, input: Any, min: Any = None, max: Any = None) -> Node:
    x, *bounds = at.aligned(input, *(bound for bound in (min, max) if bound is not None))
    return _clamped(x, None if min is None else bounds[0], None if max is None else bounds[-1])


_rule("clamp_max")(lambda at, input, max: _clamp(at, input, None, max))


@_rule("hardtanh")
def _(at: Frame, input: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: Any = 0) -> Node:
    return _between(*at.aligned(input, min_val, max_val))


@_rule("leaky_relu")
def _(at: Frame, input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Node:
    x = at.node(input)
    return _where(_less(_ZERO, x), x, _mul(x, _real(at, negative_slope)))


@_rule("prelu")
def _(at: Frame, input: Any, weight: Any) -> Node:
    x, slope = at.node(input), at.whole(weight)
    if slope.size > 1 and len(x.shape) != 1:
        raise untraceable("applies PReLU's channels to more than a vector")
    return _where(_less(_ZERO, x), x, _mul(x, slope if slope.size > 1 else ir.reshape(slope, ())))


@_rule("elu")
def _(at: Frame, input: Any, alpha: Any = 1.0, inplace: bool = False) -> Node:
    return _elu(at.node(input), at.whole(alpha))


@_rule("celu")
def _(at: Frame, input: Any, alpha: Any = 1.0, inplace: bool = False) -> Node:
    return _elu(at.node(input), at.whole(alpha), at.whole(alpha))


@_rule("softplus")
def _(at: Frame, input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Node:
    x, rate = at.node(input), _real(at, beta)
    return _div(_softplus(_mul(x, rate), _real(at, threshold)), rate)


@_rule("gelu")
def _(at: Frame, input: Any, approximate: str = "none") -> Node:
    x = at.node(input)
    if approximate == "tanh":
        cubic = _add(x, _mul(ir.constant(0.044715), arithmetic.fixed_power(x, 3)))
        step = ufunc("tanh", _mul(ir.constant(math.sqrt(2 / math.pi)), cubic))
    else:
        step = ufunc("erf", _mul(x, ir.constant(math.sqrt(0.5))))
    return _mul(_mul(_HALF, x), _add(_ONE, step))


@_rule("dropout")
def dropout(
    at: Frame, input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False
) -> Node:
    x = at.node(input)
    if not 0 <= p <= 1:
        raise ValueError(f"fn's dropout has the probability {p}; expected one from 0 to 1")
    if not training or p == 0:
        return x
    is_dropped = _less(ir.draws(at.seed(), x.shape), at.whole(float(p)))
    return _mul(x, _where(is_dropped, _ZERO, at.whole(1 / (1 - p) if p < 1 else 0.0)))


def _reduction(name: str) -> Rule:
    def rule(at: Frame, input: Any, dim: Any = None, keepdim: bool = False) -> Node:
        x = at.node(input)
        return functions.reduced(name, x, at.axes(dim, len(x.shape)), bool(keepdim))

    return rule


def _extreme(name: str) -> Rule:
    def rule(at: Frame, input: Any, other: Any = None, **options: Any) -> Node:
        if options or isinstance(other, int | np.integer):
            raise untraceable(f"takes {name} along a dim with its indices", f"use a{name}")
        if other is None:
            return _reduction(name)(at, input)  # type: ignore[no-any-return]
        return _extremum(f"{name}imum", at, input, other)

    return rule


for _name in ("sum", "mean", "any", "all"):
    _rule(_name)(_reduction(_name))
for _name in ("max", "min"):
    _rule(f"a{_name}")(_reduction(_name))
    _rule(_name)(_extreme(_name))


def _first_extreme(name: str, at: Frame, input: Any, dim: int, keepdim: Any) -> Node:
    """Return the values of ``max(dim)`` or ``min(dim)``. The first of a tie takes the gradient."""
    x = at.node(input)
    axes = at.axes(dim, len(x.shape))
    if x.kind is not Kind.REAL:
        return functions.reduced(name, x, axes, bool(keepdim))
    length = x.shape[axes[0]]
    shape = (length,) + (1,) * (len(x.shape) - axes[0] - 1)
    places = ir.reshape(ir.cast(ir.counting(length), Kind.REAL), shape)
    is_extreme = ufunc("equal", x, functions.reduced(name, x, axes, True))
    wins = ufunc("logical_or", is_extreme, ufunc("not_equal", x, x))
    first = functions.reduced("min", _where(wins, places, ir.constant(length)), axes, True)
    chosen = _where(ufunc("equal", places, first), x, _ZERO)
    return functions.reduced("sum", chosen, axes, bool(keepdim))


FIRST_EXTREMES = {name: functools.partial(_first_extreme, name) for name in ("max", "min")}


def _variance(
    at: Frame,
    input: Any,
    dim: Any = None,
    unbiased: Any = True,
    keepdim: Any = False,
    *,
    correction: Any = None,
) -> Node:
    x = at.node(input)
    if isinstance(dim, bool):
        raise untraceable("gives unbiased in the place of dim")
    axes = at.axes(dim, len(x.shape))
    count = math.prod(x.shape[k] for k in axes) - (
        int(unbiased) if correction is None else correction
    )
    squares = ufunc("square", _sub(x, functions.reduced("mean", x, axes, True)))
    return _div(functions.reduced("sum", squares, axes, bool(keepdim)), ir.constant(max(count, 0)))


_rule("var")(_variance)


@_rule("std")
def _(*arguments: Any, **options: Any) -> Node:
    return ir.apply(Op.ROOT, call_rule(_variance, arguments, options))


def _norm_of(x: Node, p: Any, axes: tuple[int, ...], keepdim: bool) -> Node:
    if p not in (None, 2, "fro", 1, math.inf):
        raise untraceable(f"takes a norm with p={p!r}")
    return functions.norm(x, p, axes, keepdim)


@_rule("norm")
def _norm(
    at: Frame, input: Any, p: Any = 2, dim: Any = None, keepdim: bool = False, **unset: Any
) -> Node:
    if any(option is not None for option in unset.values()):
        raise untraceable(f"passes {' or '.join(unset)} to norm")
    x = as_real(at.node(input))
    return _norm_of(x, p, at.axes(dim, len(x.shape)), bool(keepdim))


@_rule("vector_norm", [torch.linalg])
def _(at: Frame, x: Any, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return _norm(at, x, ord, dim, keepdim)


@_rule("norm", [torch.linalg])
def _(at: Frame, A: Any, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Any:
    if ord not in (None, "fro") and len(at.axes(dim, len(at.node(A).shape))) > 1:
        raise untraceable("takes such a norm of a matrix")
    return _norm(at, A, ord, dim, keepdim)


@_rule("pairwise_distance")
def _(at: Frame, x1: Any, x2: Any, p: Any = 2, eps: float = 1e-6, keepdim: Any = False) -> Node:
    x = _add(_sub(*at.aligned(x1, x2)), at.whole(eps))
    return _norm_of(x, p, at.axes(-1, len(x.shape)), bool(keepdim))


def _unit(at: Frame, x: Node, p: Any, dim: Any, eps: float) -> Node:
    length = _norm_of(x, p, at.axes(dim, len(x.shape)), True)
    return _div(x, _clamped(length, at.whole(eps), None))


@_rule("normalize")
def _(at: Frame, input: Any, p: Any = 2, dim: Any = 1, eps: Any = 1e-12, out: Any = None) -> Node:
    if out is not None:
        raise untraceable("passes out to normalize")
    return _unit(at, at.node(input), p, dim, eps)


@_rule("cosine_similarity")
def _(at: Frame, x1: Any, x2: Any, dim: Any = 1, eps: float = 1e-8) -> Node:
    pair = at.aligned(x1, x2)
    shape = _mul(*pair).shape
    terms = _mul(*(_unit(at, ir.broadcast(x, shape), 2, dim, eps) for x in pair))
    return functions.reduced("sum", terms, at.axes(dim, len(shape)), False)


def _shifted(at: Frame, input: Any, dim: Any, dtype: Any) -> tuple[Node, tuple[int, ...]]:
    if dim is None or dtype is not None:
        raise untraceable("takes a softmax with a dtype, or with no dim")
    x = at.node(input)
    axes = at.axes(dim, len(x.shape))
    return _sub(x, functions.reduced("max", x, axes, True)), axes


@_rule("softmax")
def _(at: Frame, input: Any, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Node:
    x, axes = _shifted(at, input, dim, dtype)
    return _div(_exp(x), functions.reduced("sum", _exp(x), axes, True))


@_rule("log_softmax")
def _(at: Frame, input: Any, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Node:
    x, axes = _shifted(at, input, dim, dtype)
    return _sub(x, ufunc("log", functions.reduced("sum", _exp(x), axes, True)))


def _scaled(at: Frame, x: Node, variance: Node, eps: float, weight: Any, bias: Any) -> Node:
    x = _mul(x, _div(_ONE, ufunc("sqrt", _add(variance, at.whole(eps)))))
    x = x if weight is None else _mul(x, at.whole(weight))
    return x if bias is None else _add(x, at.whole(bias))


@_rule("layer_norm", [F])
def _(
    at: Frame,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Node:
    x, count = at.node(input), len(normalized_shape)
    if len(x.shape) < count <= input.ndim:
        raise untraceable("normalises over all edges")
    if x.shape[-count:] != tuple(normalized_shape):
        raise ValueError(f"fn normalises shape {x.shape} over {tuple(normalized_shape)}")
    axes = tuple(range(len(x.shape) - count, len(x.shape)))
    x = _sub(x, functions.reduced("mean", x, axes, True))
    return _scaled(at, x, functions.reduced("mean", _mul(x, x), axes, True), eps, weight, bias)


@_rule("rms_norm", [F, torch])
def _(at: Frame, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Node:
    x, count = at.node(input), len(normalized_shape)
    if len(x.shape) < count or x.shape[-count:] != tuple(normalized_shape):
        raise untraceable("normalises over all edges, or over another shape")
    if eps is None and input.dtype not in (torch.float32, torch.float64):
        raise untraceable("takes rms_norm with no eps")
    axes = tuple(range(len(x.shape) - count, len(x.shape)))
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return _scaled(at, x, functions.reduced("mean", _mul(x, x), axes, True), eps, weight, None)


@_rule("batch_norm", [F])
def _(
    at: Frame,
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = None,
    eps: float = 1e-5,
) -> Node:
    x = at.node(input)
    if training or x.shape != running_mean.shape:
        raise untraceable("normalises over all edges")
    return _scaled(at, _sub(x, at.whole(running_mean)), at.whole(running_var), eps, weight, bias)


@_rule("linear", [F], PRODUCTS)
def _(at: Frame, input: Any, weight: Any, bias: Any = None) -> Node:
    x = at.node(input)
    if not x.shape and input.ndim:
        raise untraceable("multiplies across the edges")
    x = ufunc("matmul", x, arithmetic.swap_last_axes(at.whole(weight)))
    return x if bias is None else _add(x, at.whole(bias))


@_rule("matmul __matmul__ mm mv dot bmm", also=PRODUCTS)
def _(at: Frame, input: Any, other: Any) -> Node:
    return at.multiplied(input, other)


_rule("__rmatmul__", also=PRODUCTS)(lambda at, input, other: at.multiplied(other, input))


@_rule("einsum", [torch], PRODUCTS)
def _(at: Frame, equation: str, *operands: Any) -> Node:
    given, arrow, output = equation.replace(" ", "").partition("->")
    inputs = given.split(",")
    if not arrow or "." in equation or any(len(set(own)) < len(own) for own in (*inputs, output)):
        raise untraceable("uses einsum with dots, a repeated letter or no arrow")
    pairs, output = at.letters(inputs, output, _listed(operands))
    if any(len(own) != len(x.shape) for own, x in pairs) or set(output) - set(given):
        raise ValueError(f"fn gives einsum's {equation!r} tensors of other shapes")
    (left, x), (right, y) = pairs[0], pairs[-1]
    is_product = len(pairs) == len(right) == 2 and x.shape[-1:] == y.shape[:1]
    if is_product and (left[-1:], left[:-1] + right[1]) == (right[0], output):
        return ufunc("matmul", x, y)  # which may move to the vertices
    order = output + "".join(sorted({k for own, _ in pairs for k in own} - set(output)))

    def spread(own: str, x: Node) -> Node:
        shape = tuple(x.shape[own.index(k)] if k in own else 1 for k in order)
        return ir.reshape(ir.transpose(x, [own.index(k) for k in order if k in own]), shape)

    terms = functools.reduce(_mul, itertools.starmap(spread, pairs))
    return functions.reduced("sum", terms, tuple(range(len(output), len(order))), False)


def _listed(sizes: tuple[Any, ...]) -> Sequence[Any]:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes


@_rule("view reshape", also=VIEWS)
def _reshape(at: Frame, input: Any, *sizes: Any) -> Node:
    if any(isinstance(size, torch.dtype) for size in sizes):
        raise untraceable("views a value as another dtype")
    return at.reshaped(at.node(input), _listed(sizes))


@_rule("unsqueeze", also=VIEWS)
def _(at: Frame, input: Any, dim: int) -> Any:
    k = range(input.ndim + 1)[dim]
    return _reshape(at, input, (*input.shape[:k], 1, *input.shape[k:]))


@_rule("squeeze", also=VIEWS)
def _(at: Frame, input: Any, dim: Any = None) -> Any:
    axes = Frame().axes(dim, input.ndim)
    return _reshape(at, input, [n for k, n in enumerate(input.shape) if n != 1 or k not in axes])


@_rule("flatten", also=VIEWS)
def _(at: Frame, input: Any, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape, (first, last) = input.shape, (Frame().axis(k, input.ndim) for k in (start_dim, end_dim))
    merged = math.prod(shape[first : last + 1])
    return _reshape(at, input, (*shape[:first], merged, *shape[last + 1 :]))


@_rule("unflatten", also=VIEWS)
def _(at: Frame, input: Any, dim: int, sizes: Sequence[int]) -> Any:
    k = range(input.ndim)[dim]
    return _reshape(at, input, (*input.shape[:k], *sizes, *input.shape[k + 1 :]))


@_rule("expand broadcast_to", also=VIEWS)
def _expand(at: Frame, input: Any, *sizes: Any) -> Node:
    x, wanted = at.node(input), at.shape(_listed(sizes))
    if len(_listed(sizes)) - len(wanted) and len(wanted) != len(x.shape):
        raise untraceable("moves the edges to another axis")
    own = (1,) * (len(wanted) - len(x.shape)) + x.shape
    shape = tuple(n if k == -1 else k for k, n in zip(wanted, own, strict=True))
    if any(n not in (1, k) for k, n in zip(shape, own, strict=True)):
        raise ValueError(f"fn expands a tensor of shape {x.shape} to {wanted}")
    return ir.broadcast(x, shape)


_rule("view_as reshape_as", also=VIEWS)(lambda at, input, other: _reshape(at, input, other.shape))
_rule("expand_as", also=VIEWS)(lambda at, input, other: _expand(at, input, other.shape))


@_rule("repeat")
def _(at: Frame, input: Any, *repeats: Any) -> Node:
    x, counts = at.node(input), _listed(repeats)
    given = (1,) * (len(counts) - input.ndim) + tuple(input.shape)
    shape = at.shape([n * count for n, count in zip(given, counts, strict=True)])
    own, counts = at.shape(given), counts[len(counts) - len(shape) :]
    apart = tuple(itertools.chain(*zip(counts, own, strict=True)))
    single = tuple(itertools.chain(*((1, n) for n in own)))
    return ir.reshape(ir.broadcast(ir.reshape(x, single), apart), shape)


@_rule("transpose swapaxes swapdims", also=VIEWS)
def _(at: Frame, input: Any, dim0: int, dim1: int) -> Node:
    x = at.node(input)
    order, (first, second) = list(range(len(x.shape))), at.axes((dim0, dim1), len(x.shape))
    order[first], order[second] = second, first
    return ir.transpose(x, order)


@_rule("permute", also=VIEWS)
def _(at: Frame, input: Any, *dims: Any) -> Node:
    x, order = at.node(input), [range(input.ndim)[dim] for dim in _listed(dims)]
    lead = input.ndim - len(x.shape)
    if sorted(order) != list(range(input.ndim)):
        raise ValueError(f"fn permutes a tensor of shape {tuple(input.shape)} by {order}")
    if order[:lead] != list(range(lead)):
        raise untraceable("moves the edges to another axis")
    return ir.transpose(x, [axis - lead for axis in order[lead:]])


@_rule("cat concat concatenate")
def _(at: Frame, tensors: Sequence[Any], dim: int = 0) -> Node:
    parts = tuple(map(at.node, tensors))
    return functions.joined(parts, at.axis(dim, len(parts[0].shape)))


@_rule("stack")
def _(at: Frame, tensors: Sequence[Any], dim: int = 0) -> Node:
    parts = list(map(at.node, tensors))
    k = at.axis(dim, len(parts[0].shape) + 1)
    return functions.joined(tuple(ir.reshape(x, (*x.shape[:k], 1, *x.shape[k:])) for x in parts), k)


@_rule("split", also=VIEWS)
def _split(at: Frame, input: Any, sizes: Any, dim: int = 0) -> tuple[Node, ...]:
    x = at.node(input)
    k = at.axis(dim, len(x.shape))
    if isinstance(sizes, Sequence):
        cuts = list(itertools.accumulate(map(operator.index, sizes), initial=0))
    else:
        cuts = [*range(0, x.shape[k], sizes), x.shape[k]]
    if cuts != sorted(cuts) or cuts[-1] != x.shape[k]:
        raise ValueError(f"fn splits an axis of length {x.shape[k]} into {sizes}")
    return tuple(ir.section(x, k, start, stop) for start, stop in itertools.pairwise(cuts))


@_rule("chunk", also=VIEWS)
def _(at: Frame, input: Any, chunks: int, dim: int = 0) -> Any:
    return _split(at, input, -(-input.shape[dim] // max(chunks, 0)), dim)


@_rule("glu")
def _(at: Frame, input: Any, dim: int = -1) -> Node:
    values, gates = _split(at, input, [input.shape[dim] // 2] * 2, dim)
    return _mul(values, ufunc("expit", gates))


@_rule("unbind", also=VIEWS)
def _(at: Frame, input: Any, dim: int = 0) -> tuple[Node, ...]:
    x = at.node(input)
    k = at.axis(dim, len(x.shape))
    return tuple(subscript(x, [*[slice(None)] * k, place]) for place in range(x.shape[k]))


@_rule("select", also=VIEWS)
def _(at: Frame, input: Any, dim: int, index: int) -> Node:
    x = at.node(input)
    return subscript(x, [*[slice(None)] * at.axis(dim, len(x.shape)), operator.index(index)])


@_rule("narrow", also=VIEWS)
def _(at: Frame, input: Any, dim: int, start: int, length: int) -> Node:
    x = at.node(input)
    k = at.axis(dim, len(x.shape))
    if type(start) is not int or type(length) is not int:
        raise untraceable("narrows by a tensor")
    first = start + x.shape[k] if start < 0 else start
    if not 0 <= first <= first + length <= x.shape[k]:
        raise ValueError(f"fn narrows an axis of length {x.shape[k]} to {length} from {start}")
    return ir.section(x, k, first, first + length)


def _cross(at: Frame, input: Any, other: Any, dim: Any = -1) -> Node:
    if dim is None or input.ndim != other.ndim or input.dtype != other.dtype:
        raise untraceable("takes a cross product with no dim, or of unlike tensors")
    x, y = at.aligned(input, other)
    k = at.axis(dim, len(x.shape))
    if x.shape[k] != 3 or y.shape[k] != 3:
        raise ValueError(f"fn takes the cross product of shapes {x.shape} and {y.shape}")
    a, b = ([ir.section(z, k, place, place + 1) for place in range(3)] for z in (x, y))
    parts = (_sub(_mul(a[i], b[j]), _mul(a[j], b[i])) for i, j in ((1, 2), (2, 0), (0, 1)))
    return functions.joined(tuple(parts), k)


_rule("cross", [torch.linalg])(_cross)
_rule("cross")(lambda at, input, other, dim=None: _cross(at, input, other, dim))


@_rule("__getitem__", also=VIEWS)
def getitem(at: Frame, input: Any, key: Any) -> Node:
    x = at.node(input)
    return subscript(x, at.keys(key if isinstance(key, tuple) else (key,), len(x.shape)))


@_rule("embedding", [F])
def _(
    at: Frame,
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Node:
    if padding_idx is not None or max_norm is not None or scale_grad_by_freq or sparse:
        raise untraceable("uses an embedding with options")
    return look_up(at.whole(weight), at.node(input))


def look_up(table: Node, position: Node) -> Node:
    """Return ``table[position]``, where a negative position is out of range."""
    is_negative = _less(position, ir.constant(0, (), Kind.INTEGER))
    beyond = ir.constant(table.shape[0], (), Kind.INTEGER)
    return subscript(table, [_where(is_negative, beyond, position)])


def _converted(at: Frame, input: Any, dtype: torch.dtype) -> Node:
    x, at.dtype = at.node(input), dtype
    if dtype not in _CONVERTIBLE:
        raise untraceable(f"converts a value to {dtype}")
    # An edge function's own values have NumPy's dtypes.
    source = input.dtype if isinstance(input.dtype, np.dtype) else numpy_dtype(input.dtype)
    return functions.convert(x, source, numpy_dtype(dtype))


@_rule("to", [Tensor], VIEWS)
def _to(at: Frame, input: Any, *given: Any, **named: Any) -> Node:
    dtype = None
    for each in (*given, *named.values()):
        if isinstance(each, np.dtype):  # an edge function's own values have NumPy's
            dtype = getattr(torch, name_of(each))
        elif isinstance(each, torch.dtype | Tensor):
            dtype = each.dtype if isinstance(each, Tensor) else each
        elif not isinstance(each, torch.device | str) or str(each) != "cpu":
            raise untraceable(f"passes {each!r} to the method to")
    return at.node(input) if dtype is None else _converted(at, input, dtype)


for _name, _dtype in {
    "float": torch.float32,
    "double": torch.float64,
    "long": torch.int64,
    "bool": torch.bool,
}.items():
    _rule(_name, [Tensor], VIEWS)(functools.partial(_converted, dtype=_dtype))
_rule("type_as", also=VIEWS)(lambda at, input, other: _to(at, input, other.dtype))
_rule("type", [Tensor], VIEWS)(lambda at, input, dtype: _to(at, input, dtype))
_rule("contiguous", also=VIEWS)(lambda at, input: at.node(input))
_rule("clone")(lambda at, input: at.node(input))
_rule("detach", also=VIEWS)(lambda at, input: at.detached(at.node(input)))
for _name, _value in {"zeros_like": 0, "ones_like": 1}.items():
    _rule(_name)(lambda at, x, value=_value: ir.constant(value, at.node(x).shape, at.node(x).kind))

# For each function that works in place, the one with a rule that makes a new tensor instead.
IN_PLACE = {
    getattr(Tensor, own): getattr(Tensor, other)
    for own, other in [
        *((f"{name}_", name) for name in dir(Tensor) if hasattr(Tensor, f"{name}_")),
        *((f"__i{name}__", f"__{name}__") for name in ("add", "sub", "mul", "truediv", "pow")),
    ]
    if getattr(Tensor, other) in RULES and RULES[getattr(Tensor, other)] not in VIEWS
} | {torch.relu_: torch.relu, F.leaky_relu_: F.leaky_relu, F.elu_: F.elu}
