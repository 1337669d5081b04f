"""Tensors as the constant operands of fusedmm's own functions."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import fusedmm as fm
import fusedmm.torch as ft

A = sp.csr_array([[1, 2], [0, 3]])
P = fm.plan(A)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e5m2], ids=str)
def test_narrow_tensors(dtype):
    x, w = torch.tensor([1, 10]).to(dtype), torch.tensor([1, 2, 3]).to(dtype)
    assert fm.spmm(A, x).tolist() == (P @ x).tolist() == [21, 30]
    assert fm.spmm(A, x, values=w).tolist() == (P.with_values(w) @ x).tolist() == [21, 30]
    assert fm.aggregate(A, np.multiply, fm.cols(x), fm.edges(w)).tolist() == [21, 30]


def test_a_lazily_conjugated_tensor():
    assert fm.spmm(A, torch.tensor([1j, 10]).conj()).tolist() == [20 - 1j, 30]


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_plan_times_a_sparse_tensor(convert):
    identity = convert(torch.eye(2))
    for product in (P @ identity, P.dot(identity), identity @ P):
        np.testing.assert_array_equal(product.toarray(), A.toarray())
    with pytest.raises(TypeError, match="X has layout"):
        fm.spmm(P, identity)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tuning_a_call_that_has_a_gradient(dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDMM_CACHE_DIR", str(tmp_path))
    X = torch.tensor([[1.0], [10.0]], dtype=dtype, requires_grad=True)
    tuned = fm.tune(ft.spmm, A, X, budget=0.1)
    assert ft.spmm(tuned, X).tolist() == [[21], [30]]
    assert X.grad is None
