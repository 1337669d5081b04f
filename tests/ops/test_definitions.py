"""A definition alone is enough to run an operation. This one is CONTRIBUTING's."""

import dataclasses
import re
import textwrap

import numpy as np
import pytest
import reference
from support import ROOT, assert_close, operands, small_matrix

from fusedmm._core import dense
from fusedmm._core.threads import default_threads
from fusedmm._dispatch import execute
from fusedmm._ir import expression
from fusedmm._ops.operation import Operation
from fusedmm._ops.walk import Walk

A = small_matrix(np.float64)
X, Y = operands(A, 5, np.float64)


@pytest.fixture(scope="module")
def kind():
    guide = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    names = vars(expression) | vars(dense) | {"__name__": __name__, "np": np}
    names |= {"dataclasses": dataclasses, "Operation": Operation, "Walk": Walk}
    exec(textwrap.dedent(code), names)
    return names["EdgeDistance"]


def test_it_runs_by_its_meaning(kind):
    rows, columns, _ = reference.edges(A)
    found = execute(kind(), A, (X, Y), default_threads)
    assert_close(found, np.linalg.norm(X[rows] - Y[columns], axis=1))


def test_pytorch_differentiates_it(kind):
    torch = pytest.importorskip("torch")
    from fusedmm.torch import _matrices, _operators

    _operators._Operators(kind)
    handle = _matrices.as_matrix(A)[0].handle
    leaves = [torch.tensor(each, requires_grad=True) for each in (X, Y)]
    assert torch.autograd.gradcheck(lambda *t: _operators.apply(kind(), handle, A.nnz, *t), leaves)
