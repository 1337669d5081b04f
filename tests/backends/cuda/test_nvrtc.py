"""NVIDIA's compiler takes every family of kernels, and keeps their values in registers."""

import ctypes
import functools
import importlib.metadata
import re
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu_support import needs_shim, up
from per_edge import gallery
from support import features, forced, matrix, operands, run

import fusedmm as fm
from fusedmm._backends.cuda import candidates, products, timing
from fusedmm._backends.cuda import device as seam
from fusedmm._core.pattern import NAMED_PATTERNS
from fusedmm._planning.outcomes import Problem
from fusedmm._planning.strategies import Work
from fusedmm._tuning.search.contract import Case
from fusedmm._tuning.search.example import example_for

pytestmark = needs_shim
A = matrix([0, 3, 1, 30, 5000], 13)


@functools.cache
def nvrtc():
    try:
        files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs the nvrtc extra")
    return ctypes.CDLL(next(file for file in files if file.name == "libnvrtc.so.12").locate())


def log_of(source, architecture):
    """With the options that CuPy passes."""
    library, program, size = nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    options = f"-arch={architecture} -ftz=true --ptxas-options=-v --no-cache"
    listed = " ".join([options, *seam.options_for(source)]).encode().split()
    assert not library.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), None, 0, None, None
    )
    status = library.nvrtcCompileProgram(
        program, len(listed), (ctypes.c_char_p * len(listed))(*listed)
    )
    library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    library.nvrtcGetProgramLog(program, log)
    library.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log.value.decode()
    assert b"warning" not in log.value, log.value.decode()
    return log.value.decode()


def check(sources):
    assert sources
    nvrtc()
    with ThreadPoolExecutor(2) as pool:
        for architecture in ("sm_80", "sm_90"):
            for log in pool.map(functools.partial(log_of, architecture=architecture), sources):
                assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


@pytest.fixture
def sources(monkeypatch):
    """Those that calls would launch."""
    found = set()

    def module(code, options):
        found.add(code)
        return types.SimpleNamespace(get_function=lambda name: lambda *arguments: None)

    monkeypatch.setattr(seam.cupy, "RawModule", module)
    monkeypatch.setattr(seam, "_kernel", seam._kernel.__wrapped__)
    return found


@pytest.mark.parametrize(
    "kernel", ["spmm", "spmm_max", "sddmm", "sigmoid", "student_t", "attention"]
)
def test_the_usual_widths(kernel, sources):
    for width, dtype in ((8, "f4"), (32, "f8"), (128, "f2"), (256, "f4")):
        run(kernel, A, *map(up, operands(A, width, dtype)))
    assert all(re.search(r'_Pragma\("unroll \d"\) for \(int edge', each) for each in sources)
    check(sources)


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
