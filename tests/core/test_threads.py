"""The rules for threads: how many, the same bits, forks, and process-wide state."""

import concurrent.futures
import ctypes
import ctypes.util
import importlib.util
import os
import platform
import threading

import numpy as np
import pytest
import reference
import threadpoolctl
from support import (
    assert_same_bits,
    each_kernel,
    linux_only,
    matrix,
    needs_openmp,
    operands,
    printed_by,
    run,
)

import fusedmm as fm
from fusedmm._core import system, threads
from fusedmm._core.conversion import as_sparse

needs_two_cores = pytest.mark.skipif(threads.usable_cores() < 2, reason="needs two cores")

BIG_CALL = """
import os, numpy as np, scipy.sparse as sp
A, X = sp.csr_array(np.ones((300, 1000))), np.ones((1000, 32))

def threads_started(**options):
    import fusedmm
    before = len(os.listdir("/proc/self/task"))
    assert (fusedmm.spmm(A, X, **options) == 1000).all()
    return len(os.listdir("/proc/self/task")) - before
"""


def hub_matrix():
    return matrix([3] * 2000 + [90_000] + [0, 7] * 500, 500)


@each_kernel
@pytest.mark.usefixtures("isa", "many_cores")
@pytest.mark.parametrize("width", [1, 33])
def test_the_bits_do_not_depend_on_threads(kernel, width):
    A = hub_matrix()
    X, Y = operands(A, width)
    alone = run(kernel, A, X, Y, workers=1)
    for workers in (2, 3, 7, -1, None):
        assert_same_bits(run(kernel, A, X, Y, workers=workers), alone)


@pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="FE_UPWARD's value is x86's"
)
@pytest.mark.usefixtures("many_cores")
def test_every_thread_rounds_as_the_caller_does():
    name, upward = (
        ("ucrtbase", 0x200) if system.IS_WINDOWS else (ctypes.util.find_library("m"), 0x800)
    )
    libm = ctypes.CDLL(name)
    A = hub_matrix()
    _, Y = operands(A, 33)
    to_nearest = fm.spmm(A, Y, workers=4)
    libm.fesetround(upward)
    try:
        alone, together = fm.spmm(A, Y, workers=1), fm.spmm(A, Y, workers=4)
        assert libm.fegetround() == upward
    finally:
        libm.fesetround(0)
    assert_same_bits(together, alone)
    assert (alone != to_nearest).any()
    assert_same_bits(fm.spmm(A, Y, workers=4), to_nearest)


@needs_openmp
@needs_two_cores
@linux_only
@pytest.mark.parametrize(
    ("setup", "options", "environment", "started"),
    [
        ("", "", {"OMP_NUM_THREADS": "2"}, 1),
        ("", "", {"OMP_NUM_THREADS": "2", "OMP_PROC_BIND": "true"}, 1),
        ("", "", {"OMP_NUM_THREADS": "1"}, 0),
        ("", "workers=2", {"OMP_NUM_THREADS": "1"}, 1),
        ("", "workers=1", {}, 0),
        ("threadpoolctl.threadpool_limits(1)", "", {}, 0),
        ("threadpoolctl.threadpool_limits(2, 'openmp')", "", {"OMP_NUM_THREADS": "1"}, 1),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", "", {}, 0),
        ("fusedmm._core.system.cpu_quota = lambda: 1", "", {"OMP_NUM_THREADS": "8"}, 0),
        ("fusedmm._core.system.cpu_quota = lambda: 1", "workers=-1", {}, 0),
    ],
)
def test_threads_really_started(setup, options, environment, started):
    code = f"import fusedmm, threadpoolctl\n{BIG_CALL}\n{setup}\nprint(threads_started({options}))"
    assert printed_by(code, **environment) == str(started)


@needs_openmp
def test_workers(monkeypatch, many_cores):
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    limits = {workers: threads.thread_limit(workers)() for workers in (3, 10**6, -1, -3, -60)}
    assert limits == {3: 3, 10**6: 64, -1: 8, -3: 6, -60: 1}


@each_kernel
@pytest.mark.parametrize(
    ("workers", "error"), [(0, ValueError), (-(10**6), ValueError), (2.0, TypeError)]
)
def test_bad_workers(kernel, workers, error):
    A = matrix([], 0)
    with pytest.raises(error, match=f"workers is {workers}; expected"):
        run(kernel, A, *operands(A, 1), workers=workers)


@linux_only
@pytest.mark.parametrize(
    ("mount", "group", "files", "quota"),
    [
        ("/ cgroup2 rw", "0::/", {"cpu.max": "150000 100000"}, 2),
        ("/ cgroup2 rw", "0::/", {"cpu.max": "max 100000"}, None),
        ("/ cgroup2 rw", "0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("/ cgroup2 rw", "0::/a:b", {"cpu.max": "8000 1000", "a:b/cpu.max": "3000 1000"}, 3),
        (
            "/docker/1 cgroup rw,cpu,cpuacct",
            "4:cpu,cpuacct:/docker/1\n3:cpuset:/other",
            {"cpu.cfs_quota_us": "400000", "cpu.cfs_period_us": "100000"},
            4,
        ),
        ("/ cgroup rw,cpu", "1:cpu:/", {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "9"}, None),
        ("/ cgroup rw,cpuset", "1:cpu:/", {"cpu.max": "1 1"}, None),
    ],
)
def test_container_quota(tmp_path, mount, group, files, quota):
    root, kind, options = mount.split()
    (tmp_path / "cgroup").write_text(f"{group}\n")
    (tmp_path / "mountinfo").write_text(
        "20 1 8:1 / / rw - ext4 /dev/sda rw\n"
        f"30 20 0:26 {root} {tmp_path}/groups rw shared:4 - {kind} cgroup {options}\n"
    )
    for name, text in files.items():
        (tmp_path / "groups" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "groups" / name).write_text(f"{text}\n")
    assert system.cpu_quota(tmp_path) == quota


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert system.cpu_quota(tmp_path) is None


FORKED_POOL = """
import multiprocessing

def work(workers):
    return threads_started(workers=workers)

with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(work, [None, 2]).get(60))
"""


@linux_only
def test_a_forked_pool_after_a_threaded_call():
    assert printed_by(f"{BIG_CALL}\nthreads_started(workers=2)\n{FORKED_POOL}") == "[0, 0]"


needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


@linux_only
@needs_torch
def test_a_first_import_in_a_child_whose_parent_ran_openmp():
    parent = "import torch; torch.ones(10**7).exp()"
    assert printed_by(f"{parent}\n{BIG_CALL}\n{FORKED_POOL}") == "[0, 0]"


@linux_only
@needs_torch
@pytest.mark.parametrize("imports", ["import torch, fusedmm", "import fusedmm, torch"])
def test_beside_pytorch_in_either_import_order(imports):
    work = "for _ in range(3): threads_started(); total = torch.ones(10**6).exp().log().sum()"
    assert (
        printed_by(f"{imports}\n{BIG_CALL}\n{work}\nprint(round(float(total), -2))") == "1000000.0"
    )


def test_no_call_changes_the_thread_limits():
    A = hub_matrix()
    before = threadpoolctl.threadpool_info(), dict(os.environ)
    for workers in (1, 2):
        fm.spmm(A, operands(A, 8)[1], workers=workers)
    assert (threadpoolctl.threadpool_info(), dict(os.environ)) == before


def test_importing_does_not_flush_subnormals():
    code = """
        import sys, fusedmm, numpy as np, scipy.sparse as sp
        for dtype in "efd":
            fusedmm.spmm(sp.identity(2, "f"), np.ones(2, dtype))
        print((sys.float_info.min / 4).hex())
    """
    assert printed_by(code) == "0x0.4000000000000p-1022"


def test_many_python_threads_share_a_plan():
    A = hub_matrix()
    P = fm.plan(A.tocsc())
    inputs = [operands(A, width) for width in range(16, 28)]
    wanted = [fm.fusedmm(P, X, Y, "sigmoid") for X, Y in inputs]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = pool.map(lambda pair: fm.fusedmm(P, *pair, "sigmoid"), inputs * 3)
        for result, alone in zip(results, wanted * 3, strict=True):
            assert_same_bits(result, alone)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_call_releases_the_gil(workers):
    A = matrix([500] * 2000, 50)
    A.data[:] = 1
    X, out = np.ones((50, 128), np.float32), np.zeros((2000, 128), np.float32)
    seen_half_done, stop = threading.Event(), threading.Event()

    def watch():
        while not stop.is_set():
            first, last = out[::1999, 0].tolist()
            if first != last:
                seen_half_done.set()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        for call in range(1, 500):
            fm.spmm(A, X * call, out=out, workers=workers)
            if seen_half_done.is_set():
                break
    finally:
        stop.set()
        watcher.join()
    assert seen_half_done.is_set()


@needs_openmp
@pytest.mark.parametrize("layout", ["csc", "coo"])
def test_conversion_on_many_threads_keeps_the_edge_order(layout):
    A = matrix([0, 900, 3] * 300, 700).tocsc().asformat(layout)
    rows, columns, _ = reference.edges(A)
    order = np.argsort(rows, kind="stable")
    for count in (1, 3, 8):
        sparse = as_sparse(A, lambda count=count: count)
        np.testing.assert_array_equal(sparse.edge_ids, order)
        np.testing.assert_array_equal(sparse.indices, columns[order])
        np.testing.assert_array_equal(sparse.indptr, np.searchsorted(rows[order], range(901)))
