"""A plain kernel that meets the contract. It also tells the agent what is to be computed."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusedmm._core.dense import as_dense
from fusedmm._core.pattern import SPMM_PATTERNS, MOp, Pattern, ROp
from fusedmm._ir.expression import SHARED, Node
from fusedmm._ir.operations import Op
from fusedmm._ir.tracing import Trace
from fusedmm._ops.stages import MESSAGE, SCALAR, TERMS, VECTOR, finished

from .contract import Case

_IN_C = {
    Op.ADD: "({} + {})",
    Op.SUBTRACT: "({} - {})",
    Op.MULTIPLY: "({} * {})",
    Op.DIVIDE: "({} / {})",
    Op.NEGATIVE: "(-{})",
    Op.LESS: "({} < {})",
    Op.NOT_EQUAL: "({} != {})",
    Op.WHERE: "({} ? {} : {})",
    Op.MAXIMUM: "({0} > {1} || {0} != {0} ? {0} : {1})",
    Op.MINIMUM: "({0} < {1} || {0} != {0} ? {0} : {1})",
    Op.EXPIT: "(1 / (1 + exp(-({}))))",
    Op.CAST: "{}",
}  # the others have C's name
_AGGREGATE = {
    "sum": "z[k] += v;",
    "mean": "z[k] += v / (end - begin);",
    "max": "if (e == begin || v > z[k] || v != v) z[k] = v;",
    "min": "if (e == begin || v < z[k] || v != v) z[k] = v;",
}
_PRODUCT_ROW = """\
for (int64_t c = A->c_indptr[i]; c < A->c_indptr[i + 1]; c++) call->Z[c] = 0;
for (int64_t e = A->indptr[i]; e < A->indptr[i + 1]; e++) {
    for (int64_t b = A->b_indptr[A->indices[e]]; b < A->b_indptr[A->indices[e] + 1]; b++) {
        int64_t low = A->c_indptr[i], high = A->c_indptr[i + 1] - 1;
        while (low < high) {
            const int64_t middle = (low + high) / 2;
            if (A->c_indices[middle] < A->b_indices[b]) low = middle + 1;
            else high = middle;
        }
        call->Z[low] += values[e] * call->Y[b];
    }
}"""
_CONVERSION = """\
int64_t state_bytes(const fm_matrix *A) { return EDGES * sizeof(real); }

void convert(const fm_matrix *A, void *state, fm_needs *needs) {
    memcpy(state, A->values, EDGES * sizeof(real));   /* a layout of your own goes here */
    needs->tasks[0] = (ROWS + 255) / 256;
}
"""


def _in_c(formula: Callable[..., Any], *names: str) -> str:
    """Write a stage's formula in C, by tracing it on numbers that have these names."""
    trace = Trace(as_dense)
    named = {trace.operand(object(), np.zeros(()), SHARED): name for name in names}

    def text(node: Node) -> str:
        if node.op in (Op.INPUT, Op.CONSTANT):
            number = float(trace.arrays.get(node, node.detail))
            return named.get(node) or (
                f"{number:.0f}" if number.is_integer() else f"(real){number}"
            )
        return _IN_C.get(node.op, f"{node.op.value}({{}})").format(*map(text, node.args))

    whole = text(trace.node(formula(*map(trace.wrap, named))))
    return whole[1:-1] if whole.startswith("(") else whole


def _edge_lines(pattern: Pattern) -> list[str]:
    rop, aop = pattern.rop, pattern.aop.value
    for_features, last = "for (int64_t k = 0; k < WIDTH; k++) {", [f"    {_AGGREGATE[aop]}", "}"]
    if pattern == SPMM_PATTERNS[aop]:
        return [for_features, "    const real v = values[e] * y[k];", *last]
    t = f"    const real t = {_in_c(VECTOR[pattern.vop], 'x[k]', 'y[k]')};"
    h = f"const real h = {_in_c(SCALAR[pattern.sop], 's')};"
    v = f"    const real v = values[e] * ({_in_c(MESSAGE[pattern.mop], 'h', 't', 'y[k]')});"
    if rop is ROp.NONE:
        return [for_features, t, "    const real s = t;", f"    {h}", v, *last]
    scoring = ["real s = 0;", for_features, t, f"    s += {_in_c(TERMS[rop], 't', 'x[k]')};", "}"]
    if rop is ROp.NORM:
        scoring.append(f"s = {_in_c(functools.partial(finished, rop), 's')};")
    message = [v] if pattern.mop is MOp.MUL_COL else [t, v]
    return [*scoring, h, for_features, *message, *last]


def _row_lines(pattern: Pattern | None) -> list[str]:
    if pattern is None:
        return _PRODUCT_ROW.splitlines()
    return [
        "const int64_t begin = A->indptr[i], end = A->indptr[i + 1];",
        *(["const real *x = call->X + i * WIDTH;"] if pattern.reads_x else []),
        "real *z = call->Z + i * WIDTH;",
        "for (int64_t k = 0; k < WIDTH; k++) z[k] = 0;",
        "for (int64_t e = begin; e < end; e++) {",
        "    const real *y = call->Y + A->indices[e] * WIDTH;",
        *(f"    {line}" for line in _edge_lines(pattern)),
        "}",
    ]


def example_for(case: Case) -> str:
    """Return the source of a correct, slow kernel for the case."""
    rows = "for (int64_t i = task * 256; i < (task + 1) * 256 && i < ROWS; i++) {"
    if case.gpu is not None:
        rows = "const int64_t i = task * THREADS + threadIdx.x;\n    if (i < ROWS) {"
    body = "".join(f"        {line}\n" for line in _row_lines(case.problem.pattern))
    kernel = (
        "FM_KERNEL void kernel(const fm_call *call, int phase, int64_t task) {\n"
        "    const fm_matrix *A = &call->A;\n"
        "    const real *values = (const real *)call->state;\n"
        f"    {rows}\n{body}    }}\n}}\n"
    )
    if case.gpu is None:
        return f"{_CONVERSION}\n{kernel}"
    return f"#if HOST_PART\n{_CONVERSION}#else\n{kernel}#endif\n"
