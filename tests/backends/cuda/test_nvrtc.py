"""NVIDIA's compiler takes every family of kernels, and keeps their values in registers."""

import functools
import itertools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import machine_code
import numpy as np
import nvrtc
import pytest
from gpu_support import needs_shim, up
from per_edge import gallery
from support import features, forced, matrix, operands, run

import fusedmm as fm
from fusedmm._backends.cuda import candidates, products, timing
from fusedmm._core.pattern import NAMED_PATTERNS
from fusedmm._planning.outcomes import Problem
from fusedmm._planning.strategies import Work
from fusedmm._tuning.search.contract import Case
from fusedmm._tuning.search.example import example_for

pytestmark = needs_shim
A = matrix([0, 3, 1, 30, 5000], 13)


def check(sources):
    assert sources
    if not nvrtc.is_installed():
        pytest.skip("needs the nvrtc extra")
    with ThreadPoolExecutor(2) as pool:
        for architecture in ("sm_80", "sm_90"):
            compile_for = functools.partial(nvrtc.compiled, architecture=architecture)
            for log, _ in pool.map(compile_for, sources):
                assert "warning" not in log, log
                assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


@pytest.fixture
def sources():
    with nvrtc.launched_sources() as found:
        yield found


@pytest.mark.parametrize(
    "kernel", ["spmm", "spmm_max", "sddmm", "sigmoid", "student_t", "attention"]
)
def test_the_usual_widths(kernel, sources):
    for width, dtype in ((8, "f4"), (32, "f8"), (128, "f2"), (256, "f4")):
        run(kernel, A, *map(up, operands(A, width, dtype)))
    check(sources)


@pytest.mark.parametrize("name", ["spmm, width 128", "spmm, width 32", "spmv, float64"])
def test_a_plain_product_can_fill_a_multiprocessor(name):
    check([source := machine_code.source_of(name)])
    assert machine_code.registers_in(nvrtc.compiled(source, "sm_90")[0]) <= 32
    for architecture in ("sm_75", "sm_86", "sm_100", "sm_120"):  # which hold other counts
        assert not re.search(
            "warning|[1-9]\\d* bytes spill", nvrtc.compiled(source, architecture)[0]
        )


def test_lean_kernels_spill_nothing(sources):
    for dtype, width in itertools.product(("f2", "f4", "f8"), (1, 2, 3, 6, 20, 64, 100, 300)):
        for weighted in (True, False):
            fm.spmm(A, up(features(13, width, dtype=dtype)), weighted=weighted)
    check([each for each in sources if "FM_RESIDENT_THREADS /" in each])


@pytest.mark.skipif(not shutil.which("cuobjdump"), reason="needs cuobjdump")
@pytest.mark.parametrize(
    ("name", "instructions", "branches", "in_flight"),
    [
        ("spmm, width 128", 50, 1, 2),  # 32 registers hold no more, but twice the warps run
        ("spmm max, width 128", 140, 1, 4),
        ("spmv, float64", 35, 1, 4),
        ("sigmoid, width 128", 170, 2, 4),  # one branch checks that the warp has converged
    ],
)
def test_the_loop_over_four_edges(name, instructions, branches, in_flight):
    check([source := machine_code.source_of(name)])
    loop = machine_code.hot_loop(nvrtc.compiled(source, "sm_90")[1])
    assert len(loop.instructions) <= instructions
    assert (loop.count("BRA"), loop.count("CALL"), loop.count("LDG")) == (branches, 0, 12)
    assert loop.loads_in_flight >= in_flight


@pytest.mark.parametrize("shape", [(), (128,)], ids=["spmv", "spmm"])
def test_every_mapping(shape, sources):
    for chosen in candidates.mappings_for(Work("sum", 128, "float32")):
        fm.spmm(forced(A, chosen), up(features(13, *shape)))
    check(sources)


def test_the_gallery(sources):
    for make in gallery(A, 64).values():
        entry = make()
        entry._replace(operands=tuple(map(up, entry.operands)))(A)
    check(sources)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training(dtype, sources, device):
    import torch

    import fusedmm.torch as ft

    def leaf(*shape):
        return torch.zeros(shape, dtype=getattr(torch, dtype), requires_grad=True)

    Q, K = leaf(5, 8, 16), leaf(13, 8, 16)
    results = [ft.additive_attention(A, leaf(5, 8), leaf(13, 8), K, dropout=0.5), ft.spmm(A, K)]
    if dtype == "float32":
        results += [
            ft.attention(A, Q, K, K),
            ft.additive_attention(A, Q, K, K, att=leaf(8, 16)),
            ft.spmm(A, K, reduce="max"),
            ft.edge_softmax(A, ft.edge_dot(A, Q, K)),
            ft.fusedmm(A, Q.flatten(1), K.flatten(1), "sigmoid"),
            ft.aggregate(A, torch.nn.Sequential(torch.nn.GELU(), torch.nn.Dropout()), fm.cols(K)),
        ]
    sum(result.sum() for result in results).backward()
    check(sources)


def test_the_sparse_product_and_the_timer():
    reals = map(np.dtype, ("f4", "f8"))
    tables = [products.source_for(real, *sizes) for real in reals for sizes in products.BINS]
    check([*tables, timing._HEAD_START])


@pytest.mark.parametrize("pattern", [None, "gcn", "linlog"])
def test_the_example_that_an_agent_is_shown(pattern):
    problem = Problem(pattern and NAMED_PATTERNS[pattern], 32, "float32")
    case = Case(fm.plan(A), problem, None if pattern else fm.plan(A.T), "", 0)
    check([f"#define HOST_PART 0\n{case.source_around(example_for(case))}"])
