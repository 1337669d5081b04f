"""Every table that is keyed by the IR's operations covers those that can reach it."""

import re
from pathlib import Path

import numpy as np
import pytest

import fusedmm
from fusedmm._backends.cpu.codegen import formulas
from fusedmm._backends.cuda import values
from fusedmm._ir import expression as ir
from fusedmm._ir import gradients, interpreter
from fusedmm._ir.expression import EDGE, Kind
from fusedmm._ir.operations import Op

LEAVES = {Op.INPUT, Op.CONSTANT, Op.COUNTING, Op.EDGE_ID}
MOVES = {Op.VIEW, Op.ASSEMBLE, Op.PACKED, Op.TAKE}
REDUCTIONS = {Op.SUM, Op.MAX, Op.PRODUCT}
LOWERED_AWAY = {Op.CHOSEN_PRODUCT, Op.SCATTER, Op.SOFTMAX, Op.DETACH}
ELEMENT_WISE = set(Op) - LEAVES - MOVES - REDUCTIONS - LOWERED_AWAY
TRUTHS = {Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL, Op.SAME_BITS}
LOGICAL = {Op.LOGICAL_AND, Op.LOGICAL_OR, Op.LOGICAL_NOT}
PIECEWISE_CONSTANT = TRUTHS | LOGICAL | {Op.SIGN, Op.FLOOR_DIVIDE, Op.CAST, Op.INDEX, Op.DRAW}
BINARY = TRUTHS | {Op.LOGICAL_AND, Op.LOGICAL_OR, Op.MAXIMUM, Op.MINIMUM, Op.POWER, Op.REMAINDER}
BINARY |= {Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE, Op.FLOOR_DIVIDE}


def by_name(operations):
    return sorted(operations, key=lambda op: op.value)


def example(op):
    """Return a node of this operation, and an array for each of its arguments."""
    count = 3 if op in (Op.WHERE, Op.DRAW) else 2 if op in BINARY else 1
    kinds = [Kind.BOOL if op in LOGICAL else Kind.INTEGER if op is Op.INDEX else Kind.REAL] * count
    kinds[0] = Kind.BOOL if op in (Op.WHERE, Op.CAST) else kinds[0]
    dtypes = {Kind.BOOL: bool, Kind.INTEGER: np.int64, Kind.REAL: np.float64}
    arrays = {
        ir.leaf(k, np.dtype(dtypes[kind]), (2,), kind, EDGE): np.array([[k + 1.5, 0.5]]).astype(
            dtypes[kind]
        )
        for k, kind in enumerate(kinds)
    }
    if op is Op.CAST:
        return ir.cast(*arrays, Kind.REAL), arrays
    return ir.apply(op, *arrays, detail=3 if op is Op.INDEX else None), arrays


def test_every_element_wise_operation_has_a_cost():
    assert set(ir.COSTS) == ELEMENT_WISE


def test_every_operation_has_a_derivative_or_is_piecewise_constant():
    differentiable = (ELEMENT_WISE - PIECEWISE_CONSTANT) | REDUCTIONS | (MOVES - {Op.PACKED})
    assert set(gradients.RULES) == differentiable


@pytest.mark.parametrize("op", by_name(ELEMENT_WISE - {Op.INDEX, Op.SAME_BITS, Op.DRAW}))
def test_numpy_and_pytorch_interpret_an_operation_alike(op):
    torch = pytest.importorskip("torch")
    from fusedmm.torch import _interpreter

    node, arrays = example(op)
    edges = _interpreter.Edges(*torch.zeros(2, 1, dtype=torch.int64), 1)
    tensors = [torch.tensor(array) for array in arrays.values()]
    found = _interpreter.compute(node, tensors, edges, torch.float64)
    np.testing.assert_allclose(found.numpy(), interpreter.evaluate(node, arrays, np.dtype(float)))


@pytest.mark.parametrize("op", [Op.INDEX, Op.SAME_BITS, Op.DRAW])
def test_numpy_interprets_the_operations_that_it_has_no_name_for(op):
    node, arrays = example(op)
    assert interpreter.evaluate(node, arrays, np.dtype(float)).shape == (1, 2)


@pytest.mark.parametrize("op", by_name(ELEMENT_WISE - {Op.INDEX}))
def test_the_cpu_has_a_formula_for_an_operation(op):
    node, arrays = example(op)
    text = formulas.vector_formula(node, [formulas.Value("a")] * len(arrays)).text
    headers = "".join(
        path.read_text("utf-8") for path in Path(fusedmm.__file__).parent.rglob("*.h")
    )
    assert "a" in text
    assert all(f"{name}(" in headers for name in re.findall(r"(fm_\w+)\(", text))


def test_cuda_has_a_formula_for_every_operation():
    assert {*values._FORMULAS, *values._ON_REALS} == ELEMENT_WISE - {Op.INDEX}
