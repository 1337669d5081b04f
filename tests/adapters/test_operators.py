"""fusedmm.torch as PyTorch sees it: autograd, torch.compile, sparse tensors, threads, errors."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch_reference
from support import each_reduction, matrix, printed_by, python
from torch.testing import assert_close

import fusedmm as fm
import fusedmm.torch as ft
from fusedmm.torch import _handles, _matrices

A = matrix([2, 0, 5, 1], 3, np.float64).tocoo()  # rectangular, with duplicates and an empty row
P = fm.plan(A)


def leaf(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def dropped(P, Q, K, V):
    torch.manual_seed(1)
    return ft.attention(P, Q, K, V, dropout=0.4)


# Each function of a plan and tensors, and the shapes of those.
CALLS = {
    **{
        reduce: (lambda P, X, w, r=reduce: ft.spmm(P, X, values=w, reduce=r), (3, 2, 2), (8, 2))
        for reduce in ("sum", "mean", "max", "min")
    },
    "stored mean": (lambda P, X: ft.spmm(P, X, reduce="mean"), (3, 2)),
    "edge_dot": (ft.edge_dot, (4, 2, 3), (3, 2, 3)),
    **{
        name: (lambda P, X, Y, w, n=name: ft.fusedmm(P, X, Y, n, values=w), (4, 2), (3, 2), (8,))
        for name in ("sigmoid", "one_minus_sigmoid", "student_t", "fr", "linlog", "forceatlas")
    },
    "gcn": (lambda P, Y, w: ft.fusedmm(P, None, Y, "gcn", values=w), (3, 2), (8,)),
    "edge_softmax": (ft.edge_softmax, (8, 2)),
    "attention": (
        lambda P, Q, K, V, b: ft.attention(P, Q, K, V, bias=b),
        (4, 2, 3),
        (3, 2, 3),
        (3, 2, 2),
        (8,),
    ),
    "gat": (ft.additive_attention, (4, 2), (3, 2), (3, 2, 2)),
    "gatv2": (
        lambda P, Q, K, att: ft.additive_attention(P, Q, K, K, att=att),
        (4, 2, 3),
        (3, 2, 3),
        (2, 3),
    ),
    "dropout": (dropped, (4, 3), (3, 3), (3, 2)),
}
each_call = pytest.mark.parametrize("name", CALLS)


def call_and_leaves(name, dtype=torch.float64):
    function, *shapes = CALLS[name]
    return lambda *operands: function(P, *operands), [leaf(*s, dtype=dtype) for s in shapes]


@each_call
def test_gradcheck(name):
    assert torch.autograd.gradcheck(*call_and_leaves(name))


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "fusedmm":
            self.calls.append((operator, arguments))
        return operator(*arguments, **options or {})


@pytest.mark.parametrize(
    "name",
    ["mean", "max", "edge_dot", "fr", "edge_softmax", "attention", "gat", "gatv2", "dropout"],
)
def test_opcheck_of_every_operator_that_a_step_runs(name):
    call, leaves = call_and_leaves(name, torch.float32)
    with Recorder() as recorder:
        call(*leaves).square().sum().backward()
    assert len(recorder.calls) > 1
    for place, (operator, arguments) in enumerate(recorder.calls):
        fresh = [
            a.detach().requires_grad_(place == 0 and a.requires_grad) if torch.is_tensor(a) else a
            for a in arguments
        ]
        torch.library.opcheck(operator, fresh)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_every_plan_of_a_size(backend):
    names = [name for name in CALLS if name != "dropout"]

    def model(plan, leaves):
        return [CALLS[name][0](plan, *own).sin() for name, own in zip(names, leaves, strict=True)]

    leaves = [call_and_leaves(name)[1] for name in names]
    flat = [tensor for own in leaves for tensor in own]
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for seed in (0, 1):
        other = matrix([2, 2, 1, 3], 3, seed=seed)
        with torch._dynamo.config.patch(error_on_recompile=True):
            ours = compiled(fm.plan(other), leaves)  # the plan is gone before the backward pass
        gc.collect()
        wanted = model(other, leaves)
        assert_close(ours, wanted)
        assert_close(*(torch.autograd.grad(sum(z.sum() for z in r), flat) for r in (ours, wanted)))


@each_call
def test_a_gradient_of_stride_0_and_a_retained_graph(name):
    call, leaves = call_and_leaves(name)
    Z = call(*leaves)
    wanted = torch.autograd.grad(Z, leaves, torch.ones_like(Z), retain_graph=True)
    for _ in range(2):
        assert_close(torch.autograd.grad(Z.sum(), leaves, retain_graph=True), wanted)


@each_call
def test_any_strides(name):
    call, leaves = call_and_leaves(name)
    strided = [torch.stack([tensor, tensor], -1)[..., 0] for tensor in leaves]
    ours, wanted = call(*strided), call(*leaves)
    assert_close(ours, wanted)
    assert_close(*(torch.autograd.grad(Z.square().sum(), leaves) for Z in (ours, wanted)))


@each_reduction
def test_an_empty_row_passes_no_gradient(reduce):
    X = leaf(3, 2)
    G = torch.zeros(4, 2, dtype=X.dtype)
    G[1] = float("nan")
    ft.spmm(P, X, reduce=reduce).backward(G)
    assert not X.grad.any()


def test_the_result_has_the_features_dtype():
    X, w = leaf(3, 2, dtype=torch.bfloat16), leaf(8)
    Z = ft.spmm(P, X, values=w)
    Z.sum().backward()
    assert (Z.dtype, X.grad.dtype, w.grad.dtype) == (torch.bfloat16, torch.bfloat16, torch.float64)
    assert ft.spmm(P, X.float()).dtype == torch.float32
    assert ft.edge_dot(P, leaf(4, 2, dtype=torch.float32), X).dtype == torch.float32
    assert_close(
        ft.spmm(P, w[:3], values=torch.arange(8)), ft.spmm(P, w[:3], values=w * 0 + torch.arange(8))
    )


def test_autocast():
    square = fm.plan(matrix([3] * 6, 6))
    layer, X = torch.nn.Linear(4, 8), torch.randn(6, 4)
    with torch.autocast("cpu", torch.bfloat16):
        H = layer(X)
        Z = ft.attention(square, H, H, ft.spmm(square, H))
    assert Z.dtype == torch.bfloat16
    Z.sum().backward()
    H = layer(X)
    wanted = ft.attention(square, H, H, ft.spmm(square, H))
    assert_close(Z.float(), wanted, atol=0.03, rtol=0)
    assert_close(
        layer.weight.grad, torch.autograd.grad(wanted.sum(), layer.weight)[0], atol=0.1, rtol=0
    )


def test_dropout_is_fair_independent_and_seeded():
    ring = fm.plan(sp.eye_array(20_000))
    Q, V = torch.zeros(20_000, 4), torch.ones(20_000, 4, 1)

    def draw(dropout=0.3):
        return ft.additive_attention(ring, Q, Q, V, dropout=dropout)[..., 0]

    first, second = draw(), draw()
    assert_close(first.unique(), torch.tensor([0, 1 / 0.7]))
    assert_close(first.mean(0), torch.ones(4), atol=0.02, rtol=0)
    series = torch.cat([first, second, first.roll(1, 0)], 1).T
    assert_close(torch.corrcoef(series), torch.eye(12), atol=0.03, rtol=0)
    torch.manual_seed(0)
    assert torch.equal(draw(), first)
    assert not draw(1).any()
    assert draw(0).eq(1).all()


@each_reduction
@pytest.mark.parametrize("layout", ["csr", "coo", "uncoalesced"])
def test_sparse_tensors_and_the_gradient_of_their_values(layout, reduce):
    B = sp.random_array((5, 4), density=0.6, random_state=0).tocsr().tocoo()
    X, w = leaf(4, 3), leaf(B.nnz)
    places = torch.stack(torch_reference.ends(B))
    if layout == "csr":
        T = torch.sparse_csr_tensor(torch.tensor(B.tocsr().indptr).long(), places[1], w, B.shape)
    elif layout == "coo":
        T = torch.sparse_coo_tensor(places, w, B.shape).coalesce()
    else:
        T = torch.sparse_coo_tensor(places.flip(1), w.flip(0), B.shape)
    ours, wanted = ft.spmm(T, X, reduce=reduce), ft.spmm(B, X, values=w, reduce=reduce)
    assert_close(*(torch.autograd.grad(Z.square().sum(), (X, w)) for Z in (ours, wanted)))
    assert_close(ft.spmm(T.detach(), X, reduce=reduce), wanted)
    assert_close(ft.spmm(fm.plan(T.detach()), X, reduce=reduce), wanted)
    with torch.no_grad():
        assert_close(ft.spmm(T, X, reduce=reduce), wanted)


def test_duplicates_in_a_sparse_tensor():
    X, w = leaf(3, 2), leaf(8)
    T = torch.sparse_coo_tensor(torch.stack(torch_reference.ends(A)), w, A.shape)
    assert_close(ft.spmm(T.detach(), X, reduce="mean"), ft.spmm(P, X, values=w, reduce="mean"))
    results = ft.spmm(T, X), ft.spmm(P, X, values=w)
    assert_close(*(torch.autograd.grad(Z.square().sum(), w) for Z in results))
    with pytest.raises(ValueError, match="duplicate entries"):
        ft.spmm(T, X, reduce="mean")


def test_a_plan_holds_constants():
    T = torch.eye(3, requires_grad=True).to_sparse_csr()
    for attempt in (lambda: fm.plan(T), lambda: P.with_values(leaf(8)), lambda: P @ leaf(3)):
        with pytest.raises(ValueError, match=r"requires grad.*values="):
            attempt()


@pytest.mark.parametrize("kind", ["scipy", "torch"])
def test_a_matrix_that_changes_between_calls_and_before_backward(kind):
    B = sp.csr_array(np.array([[1.0, 0], [0, 2]]))
    parts = map(torch.from_numpy, (B.indptr, B.indices, B.data))
    given, X = B if kind == "scipy" else torch.sparse_csr_tensor(*parts), leaf(2)
    before = ft.spmm(given, X)
    B.data[0] = 5
    assert_close(ft.spmm(given, X), X * torch.tensor([5, 2]))
    B.indices[1] = 0
    assert_close(ft.spmm(given, X), X[0] * torch.tensor([5, 2]))
    before.sum().backward()
    assert X.grad.tolist() == [1, 2]


def test_a_fingerprint_notices_any_change():
    def fingerprint(array, threads=1):
        return fm._kernels.driver.fingerprint(array, lambda: threads)

    rng = np.random.default_rng(0)
    numbers = rng.integers(9, size=300_003, dtype=np.int32)
    original = fingerprint(numbers)
    assert fingerprint(numbers.copy(), 2) == original
    for place in [0, -1, -4, *rng.integers(len(numbers), size=50)]:
        changed = numbers.copy()
        changed[place] ^= 1 << rng.integers(31)
        assert fingerprint(changed) != original
    assert fingerprint(np.roll(numbers, 16)) != original
    square = numbers[:100].reshape(10, 10)
    assert fingerprint(square.T) != fingerprint(square)


def test_from_edge_index():
    edge_index = torch.tensor([[1, 0, 1, 1], [3, 0, 2, 3]])
    plan = ft.from_edge_index(edge_index, (2, 4))
    entries = plan.tocoo()
    assert (plan.shape, plan.data.tolist()) == ((4, 2), [1] * 4)
    assert [entries.col.tolist(), entries.row.tolist()] == edge_index.tolist()
    assert ft.from_edge_index(edge_index.T.contiguous().T.short()).shape == (4, 4)
    assert ft.from_edge_index(edge_index, 7).shape == (7, 7)
    assert ft.from_edge_index(edge_index[:, :0]).shape == (0, 0)


def test_plans_are_freed_without_the_garbage_collector():
    edge_index, X = torch.tensor([[0, 1], [1, 2]]), leaf(3, 2)
    gc.disable()
    try:
        handle = _matrices.plan_edges(edge_index, 3, 3)
        assert handle == _matrices.plan_edges(edge_index, 3, 3)
        plan = ft.from_edge_index(edge_index)
        ft.spmm(plan, X, reduce="mean").sum().backward()
        graphs = [weakref.ref(_handles.state_behind(handle)), weakref.ref(plan._state)]
        stale = handle.clone()
        del handle, plan, edge_index
        assert [graph() for graph in graphs] == [None, None]
    finally:
        gc.enable()
    with pytest.raises(ValueError, match="no longer exists"):
        torch.ops.fusedmm.spmm(stale, X, None, True, "sum", 3)


def test_an_unpickled_plan():
    X = leaf(3, 2)
    assert_close(ft.spmm(pickle.loads(pickle.dumps(P)), X), ft.spmm(P, X))


@pytest.mark.parametrize("name", ["max", "fr", "attention", "gat", "gatv2", "dropout"])
def test_nothing_grows_as_edges_times_width(name):
    dense = fm.plan(sp.csr_array(np.ones((300, 400), np.float32)))
    function, *shapes = CALLS[name]
    sizes = {4: 300, 3: 400, 8: dense.nnz, 2: 2}
    leaves = [
        leaf(sizes[first], *rest[:-1], *([2] if first == 8 or name == "gat" else [64]) * bool(rest))
        for first, *rest in shapes
    ]
    function(dense, *leaves).sum().backward()  # builds the transpose
    tracemalloc.start()  # the kernels take all their memory from NumPy, which reports it
    function(dense, *leaves).sum().backward()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < dense.nnz * 8 * 8


@pytest.mark.parametrize(
    ("attempt", "error", "message"),
    [
        (lambda: ft.spmm(P, np.ones(3)), TypeError, "X is of type ndarray; expected a tensor"),
        (lambda: ft.spmm(P, torch.arange(3)), TypeError, "X has dtype torch.int64"),
        (lambda: ft.spmm(P, leaf(4)), ValueError, r"X has shape \(4,\); expected \(3,\)"),
        (lambda: ft.spmm(P, torch.ones(3, device="meta")), ValueError, "X is on meta"),
        (lambda: ft.spmm(P, leaf(3), values=leaf(7)), ValueError, r"values has shape \(7,\)"),
        (lambda: ft.spmm(P, leaf(3), values=leaf(8), weighted=False), ValueError, "weighted=False"),
        (lambda: ft.spmm(P, leaf(3), reduce="prod"), ValueError, "reduce is 'prod'"),
        (lambda: ft.spmm(A * 1j, leaf(3)), TypeError, "A has dtype complex128"),
        (lambda: ft.spmm(torch.eye(3), leaf(3)), TypeError, "A is of type Tensor"),
        (lambda: ft.spmm(torch.eye(3).to_sparse_csc(), leaf(3)), TypeError, "A has layout"),
        (lambda: ft.fusedmm(P, None, leaf(3, 2), "fr"), TypeError, "X is of type NoneType"),
        (lambda: ft.fusedmm(P, None, leaf(4, 2), "gcn"), ValueError, r"Y has shape \(4, 2\)"),
        (lambda: ft.edge_softmax(P, leaf(9)), ValueError, r"scores has shape \(9,\)"),
        (
            lambda: ft.attention(P, leaf(4, 1), leaf(3, 1), leaf(3, 1), dropout=2),
            ValueError,
            "dropout is 2",
        ),
        (lambda: ft.from_edge_index(torch.ones(2, 3)), TypeError, "edge_index has dtype float32"),
        (lambda: ft.from_edge_index(torch.ones(3, 2).long()), ValueError, r"shape \(3, 2\)"),
        (lambda: ft.from_edge_index(torch.tensor([[0], [-1]])), ValueError, "target -1"),
        (lambda: ft.from_edge_index(torch.tensor([[2], [0]]), (2, 4)), ValueError, "source 2"),
        (lambda: ft.from_edge_index(torch.tensor([[0], [0]]), 1.5), TypeError, "size is 1.5"),
    ],
)
def test_errors_name_the_argument(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_threads_follow_pytorch():
    code = """
        import os, fusedmm.torch as ft, scipy.sparse as sp, torch
        from fusedmm.torch._arrays import threads
        for count in (1, 2):
            torch.set_num_threads(count)
            print(threads()() == min(count, os.cpu_count()))
    """
    expected = ["True", str(bool(fm._kernels.driver.HAS_OPENMP))]
    assert printed_by(code, OMP_NUM_THREADS="1").split() == expected


def test_data_loader_workers_after_a_kernel_has_run():
    code = """
        import torch, fusedmm.torch as ft
        edge_index, X = torch.randint(2000, (2, 200_000)), torch.randn(2000, 32)
        plan = ft.from_edge_index(edge_index, 2000)
        wanted = ft.attention(plan, X, X, X)

        def load(_):
            return [ft.attention(p, X, X, X) for p in (plan, ft.from_edge_index(edge_index, 2000))]

        loader = torch.utils.data.DataLoader(
            range(3), num_workers=2, collate_fn=load, multiprocessing_context="fork"
        )
        print(sum(torch.equal(Z, wanted) for batch in loader for Z in batch))
    """
    assert printed_by(code) == "6"


@pytest.mark.parametrize(("module", "missing"), [("torch", "torch"), ("pyg", "torch_geometric")])
def test_a_missing_dependency_names_its_extra(module, missing):
    finished = python("-c", f"import sys; sys.modules['{missing}'] = None; import fusedmm.{module}")
    assert f"pip install 'fusedmm[{module}]'" in finished.stderr
