"""Partitions, epochs on several ranks of one machine, and products on a local Dask cluster."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import suite

import fusedmm as fm

PARTS = 8


def rows_exchanged(A, owners):
    readers = np.repeat(owners, np.diff(A.indptr))
    is_cut = readers != owners[A.indices]
    return len(np.unique(readers[is_cut] * A.shape[0] + A.indices[is_cut]))


@pytest.mark.parametrize(
    "name", ["pubmed", "tolokers", "dblp-2010", "cnr-2000", "bcsstk32", "wave", "wang4"]
)
def test_partitions(benchmark, name):
    pymetis, A = importlib.import_module("pymetis"), suite.graph(name)
    links = scipy.sparse.triu(A.astype(bool) + A.T.astype(bool), 1)
    links = scipy.sparse.csr_array(links + links.T)
    adjacency = pymetis.CSRAdjacency(links.indptr.astype(int), links.indices.astype(int))
    found = {
        "order": benchmark.pedantic(fm.partition, (A, PARTS), {"method": "order"}),
        "metis": fm.partition(A, PARTS, method="metis"),
        "plain METIS": np.array(pymetis.part_graph(PARTS, adjacency, recursive=False)[1]),
        "random": np.random.default_rng(0).integers(PARTS, size=A.shape[0]),
    }
    benchmark.extra_info.update(
        work="partition",
        case=name,
        seconds=benchmark.stats["median"],
        rows={method: rows_exchanged(A, owners) for method, owners in found.items()},
        edge_balance={
            method: np.bincount(owners, np.diff(A.indptr)).max() * PARTS / A.nnz
            for method, owners in found.items()
        },
    )


@contextlib.contextmanager
def training(folder, A, model, ranks, prefixes=None):
    """Gives a function that runs one epoch, and returns each rank's seconds and bytes."""
    folder.mkdir()
    scipy.sparse.save_npz(folder / "graph.npz", A)
    if ranks > 1:
        importlib.import_module("fusedmm.distributed").save_shards(A, folder, ranks)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    script = [sys.executable, Path(__file__).with_name("ranks.py")]
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                subprocess.Popen(
                    [
                        *prefix,
                        *script,
                        str(rank),
                        str(ranks),
                        folder,
                        model,
                        *["--alone"] * (ranks == 1),
                    ],
                    **pipes,
                )
            )
            for rank, prefix in enumerate(prefixes or [[]] * ranks)
        ]

        def epoch():
            for process in processes:
                print(file=process.stdin, flush=True)
            return [json.loads(process.stdout.readline()) for process in processes]

        epoch()
        yield epoch


@pytest.mark.parametrize("model", ["GCN", "GAT"])
def test_epochs_on_two_ranks(race, benchmark, tmp_path, model):
    A = suite.graph("dblp-2010")
    with training(tmp_path / "1", A, model, 1) as alone:
        with training(tmp_path / "2", A, model, 2) as two:
            race("ranks", model, two, {"one process": alone}, turns=9)
        ((_, whole),) = alone()
    with training(tmp_path / "4", A, model, 4) as four:
        peaks = [four() for _ in range(3)][-1]
    benchmark.extra_info.update(memory=max(peak for _, peak in peaks) / whole, bytes=whole)


def most_rows_received(A, owners):
    readers = np.repeat(owners, np.diff(A.indptr))
    reads = np.unique((readers * A.shape[0] + A.indices)[readers != owners[A.indices]])
    return int(np.bincount(reads // A.shape[0]).max())


@pytest.mark.parametrize("parts", [4, 16, 64, 256])
def test_rows_for_the_model(benchmark, parts):
    A = suite.graph("dblp-2010")
    owners = benchmark.pedantic(fm.partition, (A, parts))
    shuffled = np.random.default_rng(0).permutation(owners)
    shares = [most_rows_received(A, each) / A.nnz for each in (owners, shuffled)]
    benchmark.extra_info.update(work="model", case=str(parts), rows_per_edge=shares, edges=A.nnz)


@contextlib.contextmanager
def slow_link(bits_a_second):
    """Two new network namespaces and a link between them. Gives the prefix that enters each."""
    if subprocess.run(["unshare", "--net", "true"], check=False).returncode:
        pytest.skip("no network namespace may be made")
    hold = ["unshare", "--net", "sh", "-c", "echo; cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(hold, **pipes) as one, subprocess.Popen(hold, **pipes) as other:
        one.stdout.readline(), other.stdout.readline()
        enter = [["nsenter", "--target", str(each.pid), "--net"] for each in (one, other)]
        steps = [(0, f"ip link add wire type veth peer name wire netns {other.pid}")]
        for k in range(2):
            steps += [(k, f"ip address add 10.0.0.{k + 1}/24 dev wire"), (k, "ip link set wire up")]
            steps += [(k, "ip link set lo up")]
            steps += [
                (k, f"tc qdisc add dev wire root tbf rate {bits_a_second} burst 64k latency 1s")
            ]
        for k, step in steps:
            if subprocess.run([*enter[k], *step.split()], check=False).returncode:
                pytest.skip(f"the kernel refuses: {step}")
        yield [[*prefix, "env", "GLOO_SOCKET_IFNAME=wire"] for prefix in enter]


def test_the_model_on_a_slow_link(race, benchmark, tmp_path):
    A, rate = suite.graph("dblp-2010"), 100_000_000
    with (
        slow_link(rate) as prefixes,
        training(tmp_path / "1", A, "GAT", 1) as alone,
        training(tmp_path / "2", A, "GAT", 2, prefixes) as two,
    ):
        race("slow link", "GAT", two, {"one process": alone})
    benchmark.extra_info.update(rate=rate, rows=most_rows_received(A, fm.partition(A, 2)))


@pytest.mark.parametrize("width", [1, 128])
def test_a_product_on_dask(race, width):
    da, distributed = map(importlib.import_module, ("dask.array", "distributed"))
    A = suite.graph("sparse-social")
    X = np.random.default_rng(0).random((A.shape[0], width), np.float32)
    local = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with distributed.Client(n_workers=2, threads_per_worker=1, **local) as client:
        half = (A.shape[0] + 1) // 2
        blocks = [
            client.scatter([A[first : first + half]], [worker])[0]
            for first, worker in zip((0, half), client.nthreads(), strict=True)
        ]
        meta, shapes = (
            scipy.sparse.csr_matrix((0, 0), dtype=A.dtype),
            (A[:half].shape, A[half:].shape),
        )
        P = fm.plan(
            da.concatenate(
                [da.from_delayed(b, s, meta=meta) for b, s in zip(blocks, shapes, strict=True)]
            )
        )

        def on_scipy():
            (shared,) = client.scatter([X], broadcast=True, direct=True, hash=False)
            products = [
                client.submit(type(A).__matmul__, block, shared, pure=False) for block in blocks
            ]
            return np.concatenate(client.gather(products, direct=True))

        np.testing.assert_allclose(P @ X, on_scipy(), rtol=1e-3)
        race("dask", f"NumPy operand, width {width}", lambda: P @ X, {"SciPy blocks": on_scipy})
