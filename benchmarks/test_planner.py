"""Planned and tuned calls: beside their peers, and beside our own plain kernels."""

import functools
import importlib.util
import time

import families
import numpy as np
import pytest
import scipy.sparse
import suite
from graphblas_peer import from_graphblas, graphblas_calls
from mkl_prepared import prepared_product
from plain_loop import plain_product
from plans import forced, only_choice

import fusedmm as fm
from fusedmm._backends.cpu.candidates import CPU
from fusedmm._bench.inputs import random_inputs
from fusedmm._bench.peers import start_mkl
from fusedmm._bench.works import check_agreement
from fusedmm._core.conversion import as_sparse
from fusedmm._core.timing import race as medians


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDMM_CACHE_DIR", str(tmp_path))


def mkl_calls(A, X):
    if importlib.util.find_spec("sparse_dot_mkl") is None:
        return {}
    start_mkl()
    from sparse_dot_mkl import dot_product_mkl

    wrapped = functools.partial(dot_product_mkl, scipy.sparse.csr_matrix(A), X)
    return {"MKL": wrapped, "prepared MKL": prepared_product(A, X)}


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def race_tuned(race, benchmark, work, case, fn, A, args, peers):
    """The tuned plan's call is ours. The cost of planning is `plan` and its first call's extra."""
    plans = []
    copying = seconds_of(lambda: plans.append(fm.plan(A)))
    planned, tuned = plans[0], fm.tune(fn, A, *args)
    others = {"plain": lambda: fn(A, *args), "planned": lambda: fn(planned, *args), **peers}
    for name, call in others.items():
        theirs = from_graphblas(call()) if name == "GraphBLAS" else call()
        check_agreement(work, name, fn(tuned, *args), theirs)
    race(work, case, lambda: fn(tuned, *args), others, turns=9)
    planning = copying + sum(planned._state.seconds.values())
    benchmark.extra_info.update(planning=planning, tuned=str(only_choice(tuned)[1]))


@pytest.mark.parametrize("width", suite.WIDTHS)
@pytest.mark.parametrize("name", suite.GRAPHS)
def test_spmm(race, benchmark, name, width):
    inputs = random_inputs(suite.graph(name), width)
    A, X = inputs.A, inputs.Y
    peers = {"C loop": plain_product(A, X), **mkl_calls(A, X)}
    race_tuned(race, benchmark, "tuned spmm", f"{name}, {width}", fm.spmm, A, [X], peers)


@pytest.mark.parametrize("name", [*suite.MATRICES, *families.IRREGULAR])
def test_spmv(race, benchmark, name):
    A = suite.matrix(name)
    x = np.random.default_rng(0).random(A.shape[1])
    peers = {"SciPy": lambda: A @ x, **mkl_calls(A, x), **graphblas_calls(A, x)}
    race_tuned(race, benchmark, "tuned spmv", name, fm.spmv, A, [x], peers)
    wide = random_inputs(A, 128)
    benchmark.extra_info["spmm"] = medians({"": lambda: fm.spmm(wide.A, wide.Y)})[""]


@pytest.mark.parametrize("name", suite.MATRICES)
def test_conversion(race, name):
    A = suite.matrix(name).T

    def ours():
        return as_sparse(A).data_by_row()

    np.testing.assert_array_equal(ours(), A.tocsr().data)
    race("conversion", name, ours, {"SciPy": A.tocsr})


@pytest.mark.parametrize("work", ["sigmoid", "attention", "sddmm"])
def test_fused(race, benchmark, work):
    inputs = random_inputs(suite.graph("dense-social"), 128)
    X = inputs.X
    fn, args = {
        "sigmoid": (fm.fusedmm, [X, X, "sigmoid"]),
        "attention": (fm.attention, [X, X, X]),
        "sddmm": (fm.sddmm, [X, X]),
    }[work]
    race_tuned(race, benchmark, "tuned fused", work, fn, inputs.A, args, {})


def kind_of(strategy):
    kinds = {
        strategy.format: strategy.format != "csr",
        "reordering": strategy.reorders,
        "both": strategy.column_block and strategy.feature_tile,
        "blocks": strategy.column_block,
        "tiles": strategy.feature_tile,
    }
    return next((kind for kind, applies in kinds.items() if applies), "prefetch")


@pytest.mark.parametrize(
    "case",
    [
        "dense-social, 128",
        "dense-social, 32",
        "sparse-social, 128",
        "blogcatalog, 128",
        "bcsstk32, 128",
        "bcsstk32, 32",
        "shuffled wave, 128",
        "shuffled dblp-2010, 128",
        "bcsstk32, 1",
        "wang4, 1",
        "dblp-2010, 1",
    ],
)
def test_each_strategy(benchmark, case):
    """The best setting of each kind of strategy that the planner considers, over plain CSR."""
    name, width = case.removeprefix("shuffled ").split(", ")
    A = suite.graph(name)
    inputs = random_inputs(families.shuffled(A) if "shuffled" in case else A, int(width))
    dtype = np.float64 if width == "1" else np.float32
    P, X = fm.plan(inputs.A.astype(dtype)), inputs.Y.astype(dtype)
    fm.spmm(P, X)
    work, F = only_choice(P)[0], P._state.structure.features
    plain, *others = CPU.candidates(work, F)
    others += [plain._replace(prefetch=distance) for distance in (0, 12, 48) if width != "1"]
    calls = {each: functools.partial(fm.spmm, forced(P, each), X) for each in (plain, *others)}
    seconds = benchmark.pedantic(medians, (calls,))
    gains = {kind_of(s): seconds[plain] / seconds[s] for s in sorted(others, key=seconds.get)[::-1]}
    benchmark.extra_info.update(work="strategies", case=case, gains=gains)


@pytest.mark.parametrize("name", ["dense-social", "blogcatalog"])
def test_a_gcn_epoch(race, name):
    """Two layers of 128 features, forward, backward and Adam's step."""
    pytest.importorskip("torch_geometric")
    import torch
    from layers import edge_index_of

    from fusedmm.pyg import GCNConv

    inputs = random_inputs(suite.graph(name), 128)
    x, labels = torch.from_numpy(inputs.X), torch.randint(16, (len(inputs.X),))

    def epoch_on(graph):
        torch.manual_seed(0)
        layers = torch.nn.ModuleList(
            [GCNConv(128, 128), GCNConv(128, 128), torch.nn.Linear(128, 16)]
        )
        optimiser = torch.optim.Adam(layers.parameters())

        def epoch():
            optimiser.zero_grad()
            hidden = layers[1](layers[0](x, graph).relu(), graph).relu()
            loss = torch.nn.functional.cross_entropy(layers[2](hidden), labels)
            loss.backward()
            optimiser.step()
            return loss.item()

        return epoch

    A = inputs.A.astype(bool).astype(np.float32)
    tuned = epoch_on(fm.tune(fm.spmm, A, inputs.X))
    others = {"plain": epoch_on(edge_index_of(name)), "planned": epoch_on(fm.plan(A))}
    assert [call() for call in others.values()] == pytest.approx([tuned()] * 2, rel=1e-4)
    race("gcn epoch", name, tuned, others)
