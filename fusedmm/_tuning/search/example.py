"""A plain kernel that meets the contract. It also tells the agent what is to be computed."""

from fusedmm._core.pattern import Pattern

from .contract import Case

_VECTOR = {
    "row": "x[k]",
    "col": "y[k]",
    "add": "x[k] + y[k]",
    "sub": "x[k] - y[k]",
    "rsub": "y[k] - x[k]",
    "mul": "x[k] * y[k]",
    "max": "x[k] > y[k] || x[k] != x[k] ? x[k] : y[k]",
    "min": "x[k] < y[k] || x[k] != x[k] ? x[k] : y[k]",
}
_TERMS = {"sum": "t", "sqnorm": "t * t", "norm": "t * t", "dot": "x[k] * t"}
_SCALAR = {
    "identity": "s",
    "sigmoid": "1 / (1 + exp(-s))",
    "one_minus_sigmoid": "1 / (1 + exp(s))",
    "relu": "s < 0 ? 0 : s",
    "leaky_relu": "s < 0 ? (real)0.2 * s : s",
    "tanh": "tanh(s)",
    "exp": "exp(s)",
    "student_t": "-2 / (1 + s)",
    "fr": "1 + (s == 0 ? 0 : 1 / s)",
    "linlog": "log1p(sqrt(s)) * 1.4426950408889634",
    "forceatlas": "sqrt(s) + (s == 0 ? 0 : 1 / s)",
}
_MESSAGE = {"none": "h", "mul_col": "h * y[k]", "mul_vec": "h * t", "add_vec": "h + t"}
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


def _edge_lines(pattern: Pattern) -> list[str]:
    vop, rop, sop, mop, aop = pattern.names.split()
    each, t = "for (int64_t k = 0; k < WIDTH; k++) {", f"    const real t = {_VECTOR[vop]};"
    h, last = f"const real h = {_SCALAR[sop]};", [f"    {_AGGREGATE[aop]}", "}"]
    if (vop, rop, sop, mop) == ("col", "none", "identity", "none"):
        return [each, "    const real v = values[e] * y[k];", *last]
    v = f"    const real v = values[e] * ({_MESSAGE[mop]});"
    if rop == "none":
        return [each, t, "    const real s = t;", f"    {h}", v, *last]
    scoring = ["real s = 0;", each, t, f"    s += {_TERMS[rop]};", "}"]
    scoring += ["s = sqrt(s);"] * (rop == "norm")
    return [*scoring, h, each, *[t] * (mop != "mul_col"), v, *last]


def _row_lines(pattern: Pattern | None) -> list[str]:
    if pattern is None:
        return _PRODUCT_ROW.splitlines()
    return [
        "const int64_t begin = A->indptr[i], end = A->indptr[i + 1];",
        *["const real *x = call->X + i * WIDTH;"] * pattern.reads_x,
        "real *z = call->Z + i * WIDTH;",
        "for (int64_t k = 0; k < WIDTH; k++) z[k] = 0;",
        "for (int64_t e = begin; e < end; e++) {",
        "    const real *y = call->Y + A->indices[e] * WIDTH;",
        *(f"    {line}" for line in _edge_lines(pattern)),
        "}",
    ]


def example_for(case: Case) -> str:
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
