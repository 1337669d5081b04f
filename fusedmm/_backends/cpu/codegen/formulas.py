"""The C for each element-wise operation. In memory, a truth value is the real 0 or 1."""

import math

from fusedmm._backends.code import Value
from fusedmm._ir import expression as ir
from fusedmm._ir.expression import Node
from fusedmm._ir.operations import Op

_OPERATORS = {Op.ADD: "{} + {}", Op.SUBTRACT: "{} - {}", Op.MULTIPLY: "{} * {}", Op.NEGATIVE: "-{}"}
_COMPARISONS = {Op.LESS: "<", Op.LESS_EQUAL: "<=", Op.EQUAL: "==", Op.NOT_EQUAL: "!="}
_ON_MASKS = {Op.LOGICAL_AND: "{} & {}", Op.LOGICAL_OR: "{} | {}", Op.LOGICAL_NOT: "~{}"}
_ON_VECTORS = {
    **_OPERATORS,
    Op.DIVIDE: "{} / {}",
    Op.CAST: "{}",
    Op.ROOT: "fm_sqrt({})",
    Op.MAXIMUM: "fm_max({}, {})",
    Op.MINIMUM: "fm_min({}, {})",
    Op.EXPIT: "fm_sigmoid_of_minus(-{})",
}  # the others have NumPy's name, after fm_
ON_INTEGERS = {
    **_OPERATORS,
    **{op: f"{{}} {sign} {{}}" for op, sign in _COMPARISONS.items()},
    Op.CAST: "{}",
    Op.ABSOLUTE: "{0} < 0 ? -{0} : {0}",
    Op.SIGN: "({0} > 0) - ({0} < 0)",
    Op.MAXIMUM: "{0} > {1} ? {0} : {1}",
    Op.MINIMUM: "{0} < {1} ? {0} : {1}",
    Op.WHERE: "{} ? {} : {}",
    Op.FLOOR_DIVIDE: "fm_integer_quotient({}, {})",
    Op.REMAINDER: "fm_integer_remainder({}, {})",
}


def as_vector(value: Value) -> str:
    return f"fm_keep({value}, fm_splat(1))" if value.is_mask else value.text


def _as_mask(value: Value) -> str:
    return value.text if value.is_mask else f"fm_nonzero({value})"


def _selection(node: Node, args: list[Value]) -> str:
    test = _as_mask(args[0])
    if ir.is_constant(node.args[2], 0):
        return f"fm_keep({test}, {args[1]})"
    if ir.is_constant(node.args[1], 0):
        return f"fm_keep(~{test}, {args[2]})"
    return f"fm_select({test}, {args[1]}, {args[2]})"


def vector_formula(node: Node, args: list[Value]) -> Value:
    """Return the C for an element-wise node on vectors of reals, or on masks."""
    op, depth = node.op, max((arg.depth for arg in args), default=0)
    vectors = list(map(as_vector, args))
    if op is Op.CONSTANT:
        assert math.isfinite(node.detail)
        return Value(f"fm_splat({float(node.detail)!r})")
    if op in _COMPARISONS:
        return Value(f"(fm_bits)({vectors[0]} {_COMPARISONS[op]} {vectors[1]})", depth, True)
    if op in _ON_MASKS:
        return Value(_ON_MASKS[op].format(*map(_as_mask, args)), depth, True)
    if op is Op.WHERE:
        return Value(_selection(node, args), depth)
    if op in (Op.MAXIMUM, Op.MINIMUM) and Op.CONSTANT in (node.args[0].op, node.args[1].op):
        # Only one side can be NaN, and the instruction passes on its second.
        fixed, other = vectors if node.args[0].op is Op.CONSTANT else vectors[::-1]
        return Value(f"fm_if_{'above' if op is Op.MAXIMUM else 'below'}({fixed}, {other})", depth)
    template = _ON_VECTORS.get(op, f"fm_{op.value}({', '.join(['{}'] * len(args))})")
    return Value(template.format(*vectors), depth, op is Op.SAME_BITS)


def integer_formula(node: Node, args: list[Value]) -> Value:
    """Return the C for an element-wise node on single integers."""
    depth = max((arg.depth for arg in args), default=0)
    if node.op is Op.CONSTANT:
        return Value(str(int(node.detail)))
    if node.op is Op.INDEX:
        return Value(f"fm_index_within({args[0]}, {node.detail})", depth)
    return Value(ON_INTEGERS[node.op].format(*args), depth)
