"""Gradients of edge functions, and of the patterns that get theirs in the same way."""

import itertools

import numpy as np
import pytest
import reference
import scipy.sparse as sp
import torch
from per_edge import Entry, expected, gallery, marked_like, unmarked
from random_functions import random_entry
from support import assert_close, awkward_matrix, matrix

import fusedmm as fm
import fusedmm.torch as ft

A = matrix([0, 3, 1, 0, 17, 2, 30, 5], 9, np.float64).tocsc()


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def on_tensors(A, entry):
    """The entry as a function of tensors, and those tensors."""
    tensors = [torch.tensor(np.asarray(unmarked(operand))) for operand in entry.operands]
    for tensor in tensors:
        tensor.requires_grad_(tensor.is_floating_point())

    def call(*tensors):
        return entry._replace(operands=tuple(map(marked_like, entry.operands, tensors)))(A, ft)

    return call, tensors


def gradcheck(call, tensors):
    return torch.autograd.gradcheck(call, tensors, eps=1e-7, atol=1e-6, rtol=1e-5, fast_mode=True)


def check_entry(A, entry, real=np.float64):
    call, tensors = on_tensors(A, entry)
    wanted = expected(A, entry.fn, *entry.operands, reduce=entry.reduce, real=real)
    assert_close(call(*tensors).detach().numpy(), wanted)
    assert gradcheck(call, tensors)


def without_duplicates(A):
    """Equal messages tie under max, where there is no derivative to check."""
    return sp.csr_array(A.toarray()).tocsc()


@pytest.mark.parametrize("name", list(gallery(A)))
def test_the_gallery(compiled_or_not, name):
    B = without_duplicates(matrix([0, 3, 1] + [30] * 20, 9)) if name == "relational_gcn" else A
    check_entry(B, gallery(B, 12, np.float64)[name]())


@pytest.mark.parametrize("seed", range(6))
def test_random_functions(compiled_or_not, seed):
    # In float64, a long function's reference has errors as large as ours, which vary with BLAS.
    check_entry(A, random_entry(A, seed, steps=10), np.longdouble)


@pytest.mark.parametrize("seed", range(6, 36))
def test_more_random_functions(in_numpy, seed):
    check_entry(A, random_entry(A, seed))


def gradients(A, entry, threads):
    call, tensors = on_tensors(A, entry)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        Z = call(*tensors)
        return torch.autograd.grad(Z, tensors, torch.linspace(-1, 1, Z.numel()).view(Z.shape))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("name", ["sigmoid_mlp", "edge_attention"])
def test_split_rows_give_the_same_bits_on_any_threads(name, request):
    B = awkward_matrix()
    entry = gallery(B, 12, np.float64)[name]()
    found = gradients(B, entry, 1)
    torch.testing.assert_close(gradients(B, entry, 2), found, rtol=0, atol=0)
    request.getfixturevalue("in_numpy")
    torch.testing.assert_close(gradients(B, entry, 1), found, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_the_first_of_tied_edges_takes_the_whole_gradient(compiled_or_not, reduce):
    P, E = fm.plan(matrix([0, 3, 3000], 4)), torch.ones(3003, 2, requires_grad=True)
    ft.aggregate(P, np.positive, fm.edges(E), reduce=reduce).sum().backward()
    assert E.grad.nonzero()[:, 0].tolist() == [0, 0, 3, 3]
    assert E.grad.sum() == 4


def test_a_tensor_that_the_function_holds_is_trained(compiled_or_not):
    Y = leaf(9, 3)

    def call(W, scale):
        return ft.aggregate(A, lambda y: scale * np.tanh(W @ y) + y @ W.T, fm.cols(Y))

    assert gradcheck(call, [leaf(2, 3), leaf()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_features(compiled_or_not, dtype):
    def step(Y, w):
        Z = ft.aggregate(A, lambda y, w: w * np.tanh(y), fm.cols(Y), fm.edges(w))
        return Z, *torch.autograd.grad(Z.sum(), (Y, w))

    Y, w = leaf(9, 20, dtype=dtype), leaf(A.nnz, dtype=torch.float32)
    for found, wanted, own in zip(step(Y, w), step(Y.double(), w), (Y, Y, w), strict=True):
        torch.testing.assert_close(found, wanted.to(own.dtype))


def test_a_vertex_without_edges_gets_no_nan(compiled_or_not):
    X = torch.tensor([[-1.0], [4.0]], requires_grad=True)
    ft.aggregate(matrix([0, 8], 2), np.sqrt, fm.rows(X)).sum().backward()
    assert X.grad.tolist() == [[0], [2]]


def test_unused_operands_and_no_edges_give_zeros(in_numpy):
    for B, used in ((A, True), (sp.csr_array(A.shape), False)):
        X, Y = leaf(8, 2), leaf(9, 2)
        ft.aggregate(B, lambda x, y: y, fm.rows(X), fm.cols(Y)).sum().backward()
        assert (X.grad.any(), Y.grad.any()) == (False, used)


def test_a_second_derivative(in_numpy):
    Y = leaf(9, 2)
    (dY,) = torch.autograd.grad(ft.edgewise(A, np.exp, fm.cols(Y)).sum(), Y, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(dY.sum(), Y)[0], dY)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # PyTorch's own, at any graph break
def test_under_torch_compile(in_numpy):
    P, Y = fm.plan(A), leaf(9, 2)

    def model(Y):
        return ft.aggregate(P, np.exp, fm.cols(Y * 2)).square().sum()

    found, wanted = (
        torch.autograd.grad(f(Y), Y) for f in (torch.compile(model, backend="eager"), model)
    )
    torch.testing.assert_close(found, wanted)


def test_numpy_functions_refuse_a_tensor_that_requires_grad():
    with pytest.raises(ValueError, match=r"fusedmm\.torch"):
        Entry(np.exp, (fm.cols(leaf(9)),))(A)


def some_patterns():
    """Each member of each stage at least once."""
    stages = (reference.VOPS, ["sum", "none", "sqnorm", "norm", "dot"], reference.SOPS)
    cycles = map(itertools.cycle, (*stages, ["mul_col", "mul_vec", "add_vec"], reference.AOPS))
    for vop, rop, sop, mop, aop in itertools.islice(zip(*cycles, strict=False), 33):
        takes_roots = sop in ("fr", "linlog", "forceatlas", "student_t")
        yield vop, "sqnorm" if takes_roots else rop, sop, mop, aop
    yield "add", "none", "tanh", "none", "mean"


def check_pattern(stages):
    def call(X, Y, values):
        return ft.fusedmm(A, X, Y, fm.Pattern(*stages), values=values)

    assert gradcheck(call, [leaf(8, 3), leaf(9, 3), leaf(A.nnz)])


@pytest.mark.parametrize("stages", list(some_patterns()), ids="-".join)
def test_any_pattern(in_numpy, stages):
    check_pattern(stages)


@pytest.mark.parametrize("stages", list(some_patterns())[:4], ids="-".join)
def test_any_pattern_compiled(stages):
    check_pattern(stages)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_pattern_with_one_tensor_on_both_sides_or_none_for_x(compiled_or_not, dtype):
    B, Y = matrix([2, 0, 3], 3), leaf(3, 4, dtype=dtype)
    for X, stages in ((Y, "sub none tanh none sum"), (None, "col none exp none mean")):
        pattern, exact = fm.Pattern(*stages.split()), Y.detach().double().requires_grad_()
        (found,) = torch.autograd.grad(ft.fusedmm(B, X, Y, pattern).sum(), Y)
        Z = ft.fusedmm(B, None if X is None else exact.clone(), exact, pattern)
        (wanted,) = torch.autograd.grad(Z.sum(), exact)
        tolerance = 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(found, wanted.to(dtype), rtol=tolerance, atol=tolerance)
