"""The models that train, and the arguments that all models share."""

import signal
import subprocess
import sys
import tempfile
import time
import tracemalloc

import numpy as np
import pytest
import reference
import scipy.sparse as sp
from pictures import (
    agreement_with_nearest,
    communities,
    link_prediction,
    undirected,
    weighted_clique,
)
from support import assert_same_bits, matrix, posix_only

import fusedmm as fm
from fusedmm._graphs.embedding.classes import f1_scores
from fusedmm._graphs.embedding.functions import MODELS
from fusedmm._io.labels import read_classes

each_model = pytest.mark.parametrize("model", MODELS)


def split_mix(seed, counter):
    z = (seed + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def below(limit, drawn):
    return int((drawn >> 11) * 2.0**-53 * limit)


def walked(A, length, seed, rows):
    """Each of those vertices' walk, with the draws that the kernel makes."""
    degrees = np.diff(A.indptr)
    for row in rows:
        at, visits = row, []
        for step in range(length if degrees[row] else 0):
            at = at if degrees[at] else row
            edge = int(np.count_nonzero(degrees[:row])) * length + step
            at = A.indices[A.indptr[at] + below(degrees[at], split_mix(seed, edge))]
            visits.append(at)
        yield visits


def force2vec(A, dim, model, epochs, batch_size, negatives, walk_length=None, learning_rate=0.3):
    """The algorithm as the manual states it, one vertex at a time, in float64."""
    generator = np.random.default_rng(0)
    Z = fm.embed(A, dim, model=model, epochs=0, rng=0).astype(np.float64)
    generator.random(Z.size, np.float32)
    seed = int(generator.integers(2**63))
    for epoch in range(epochs):
        for first in range(0, len(Z), batch_size):
            draws, before = split_mix(split_mix(seed, epoch), first), Z.copy()
            far = before[
                [below(len(Z), split_mix(split_mix(draws, 1), k)) for k in range(negatives)]
            ]
            rows = range(first, min(first + batch_size, len(Z)))
            lists = (A.indices[A.indptr[i] : A.indptr[i + 1]] for i in rows)
            if walk_length:
                lists = walked(A, walk_length, split_mix(draws, 0), rows)
            for i, neighbours in zip(rows, lists, strict=True):
                near = before[neighbours]
                share = 6 / max(len(near), 6) if walk_length is None else 1
                Z[i] += update(model, before[i], near, far, epoch, learning_rate, share)
    return Z


def update(model, z, near, far, epoch, learning_rate, share):
    if model == "sigmoid":
        sigmoid = reference.SOPS["sigmoid"]
        pull = (1 - sigmoid(near @ z)) @ near / (len(near) + 1)
        return learning_rate * (pull - sigmoid(far @ z) @ far)
    near, far = (others[(others != z).any(1)] - z for others in (near, far))
    s, t = (np.square(toward).sum(1, keepdims=True) for toward in (near, far))
    if model == "student_t":
        push = np.clip(-2 * far / (t * (1 + t)), -5, 5).sum(0)
        return learning_rate * (share * (2 * near / (1 + s)).sum(0) + push)
    force = (reference.SOPS[model](s) * near).sum(0) - (far / t).sum(0)
    return 0.999**epoch * force / (np.linalg.norm(force) or 1)


@pytest.mark.usefixtures("isa")
@each_model
@pytest.mark.parametrize(
    ("dim", "batch_size", "negatives", "walk_length"),
    [
        (2, 500, 5, 0),
        (5, 7, 0, 0),
        (9, 8, 2, None),
        (16, 1, 1, 3),
        (43, 16, 70, 0),
        (128, 20, 5, 700),
    ],
)
def test_epochs_follow_the_algorithm(model, dim, batch_size, negatives, walk_length):
    A = matrix([3, 0, 1, 1500, 0, 2] + [4, 1, 0] * 8, 30)
    A.indices[4:1504:2] = 3  # so that the hub's step stays stable
    settings = {"batch_size": batch_size, "negatives": negatives, "walk_length": walk_length}
    settings |= {
        "epochs": 1 if dim == 2 else 2,
        "learning_rate": 0.3 if model == "sigmoid" else 0.001,
    }
    Z, wanted = (
        fm.embed(A, dim, model=model, rng=0, **settings),
        force2vec(A, dim, model, **settings),
    )
    assert (Z.dtype, Z.flags.c_contiguous) == (np.float32, True)
    np.testing.assert_allclose(Z, wanted, atol=2e-5 * np.abs(wanted).max())


@each_model
@pytest.mark.parametrize("walk_length", [None, 0, 4])
@pytest.mark.usefixtures("many_cores")
def test_the_bits_depend_on_the_seed_alone(model, walk_length):
    A = matrix([5] * 700 + [9000] + [2] * 299, 1000)
    options = {"model": model, "epochs": 3, "walk_length": walk_length}
    alone = fm.embed(A, rng=1, workers=1, **options)
    assert_same_bits(fm.embed(A, rng=1, workers=5, **options), alone)
    assert_same_bits(fm.embed(fm.plan(A * 3), rng=np.random.default_rng(1), **options), alone)
    assert not np.array_equal(fm.embed(A, rng=2, **options), alone)
    assert_same_bits(*(fm.layout(A, model=model, epochs=3, rng=1, workers=k) for k in (1, 5)))


@each_model
@pytest.mark.parametrize(
    "dense",
    [np.zeros((0, 0)), [[0]], [[1]], np.zeros((5, 5)), np.eye(4), np.ones((3, 3)), np.eye(4, k=1)],
    ids=["empty", "one vertex", "one loop", "no edges", "loops", "clique", "dead end"],
)
def test_degenerate_graphs_stay_finite(model, dense):
    A = sp.csr_array(np.array(dense))
    for options in ({}, {"negatives": 0}, {"walk_length": 3}):  # without negatives, points coincide
        for dim in (1, 8):
            Z = fm.embed(A, dim, model=model, epochs=3000, rng=0, **options)
            assert Z.shape == (A.shape[0], dim)
            assert np.isfinite(Z).all()
    xy = fm.layout(A, model=model, rng=0)
    assert (xy.shape, xy.dtype) == ((A.shape[0], 2), np.float32)
    assert np.isfinite(xy).all()


@each_model
def test_communities_separate(model):
    A, groups = communities()
    assert agreement_with_nearest(fm.embed(A, 16, model=model, rng=0), groups) > 0.97
    floor = 0.6 if model == "sigmoid" else 0.97  # two dimensions hold few unlike directions
    assert agreement_with_nearest(fm.layout(A, model=model, rng=0), groups) > floor


@pytest.mark.parametrize(
    ("name", "model", "floor"),
    [("cora", "student_t", 0.78), ("citeseer", "student_t", 0.51), ("cora", "sigmoid", 0.78)],
)
def test_f1_on_real_graphs(real_graphs, name, model, floor):
    pytest.importorskip("sklearn")
    A, nodes = fm.read_graph(real_graphs / f"{name}.npz")
    classes = read_classes(real_graphs / f"{name}.labels.npy", nodes, "utf-8")
    assert f1_scores(fm.embed(A, model=model, rng=0), classes)[0] >= floor


@pytest.mark.parametrize("name", ["ppi", "wikipedia", "cora", "citeseer"])
@pytest.mark.parametrize("model", [None, "student_t"])
def test_held_out_links_rank_above_chance_on_real_graphs(real_graphs, name, model):
    A = sp.csr_array(sp.load_npz(real_graphs / f"{name}.npz"))
    assert link_prediction(A, lambda rest: fm.embed(rest, model=model, rng=0)) > 0.65


def test_held_out_links_rank_above_chance_among_hubs():
    rng, chances = np.random.default_rng(0), np.arange(1, 201) ** -0.9
    groups = rng.integers(4, size=(2, 30_000))
    groups[1, :21_000] = groups[0, :21_000]
    ends = 4 * rng.choice(200, groups.shape, p=chances / chances.sum()) + groups
    A = undirected(*ends[:, ends[0] != ends[1]], 800)
    assert link_prediction(A, lambda rest: fm.embed(rest, 32, model="student_t", rng=0)) > 0.7


@pytest.mark.parametrize("convert", [sp.csc_array, sp.coo_array, lambda A: fm.plan(A.tocsc())])
def test_the_bounded_pull_does_not_depend_on_the_format(convert):
    A = sp.csr_array(matrix([30, 2, 12, 0] * 10, 40).toarray())
    assert_same_bits(fm.embed(convert(A), 8, epochs=3, rng=0), fm.embed(A, 8, epochs=3, rng=0))


def test_a_long_rows_weights_share_the_bounded_pull():
    A, start = np.zeros((17, 17)), np.eye(17, 16, -1)
    A[0, 1:] = [1, 3] * 8
    Z = fm.embed(sp.csr_array(A), 16, epochs=1, negatives=0, weighted=True, init=start)
    np.testing.assert_allclose(Z[0], 0.02 * 6 * A[0, 1:] / A.sum(), rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({}, "spectral"),
        ({"weighted": False, "workers": 1, "epochs": None}, "spectral"),
        ({"epochs": 0}, "student_t"),
        ({"epochs": 1200}, "student_t"),
        ({"batch_size": 384}, "student_t"),
        ({"negatives": 5}, "student_t"),
        ({"learning_rate": 0.02}, "student_t"),
        ({"walk_length": 0}, "student_t"),
        ({"init": "spectral"}, "student_t"),
        ({"init": np.eye(60, 4)}, "student_t"),
    ],
)
def test_the_default_model_trains_only_if_asked_to(options, model):
    A = weighted_clique()[0]
    wanted = fm.embed(A, 4, model=model, rng=0, **options)
    assert_same_bits(fm.embed(A, 4, rng=0, **options), wanted)


@each_model
@pytest.mark.parametrize("walk_length", [None, 0, 3])
def test_weights_alone_reveal_communities(model, walk_length):
    A, groups = weighted_clique()
    options = {"model": model, "walk_length": walk_length, "epochs": 600, "rng": 0}
    assert agreement_with_nearest(fm.embed(A, 16, weighted=True, **options), groups) > 0.95
    assert agreement_with_nearest(fm.embed(A, 16, **options), groups) < 0.6


@pytest.mark.parametrize("model", ["spectral", *MODELS])
def test_the_unit_of_weights_and_edges_of_none_do_not_matter(model):
    A = weighted_clique()[0].tocoo()
    A.data[::3] = 0
    options = {"model": model, "weighted": True, "rng": 0}
    options |= {} if model == "spectral" else {"epochs": 3}
    wanted = fm.embed(sp.csr_array(A.toarray()), 8, **options)
    for scale in (2.0**-900, 1, 2.0**900):
        assert_same_bits(fm.embed(A * scale, 8, **options), wanted)


def test_a_weight_scales_its_edges_pull():
    A, start = sp.csr_array([[0, 1.0, 3], [0, 0, 0], [0, 0, 0]]), [[0, 0], [1, 0], [0, 1]]
    Z = fm.embed(A, 2, epochs=1, negatives=0, learning_rate=0.1, weighted=True, init=start)
    np.testing.assert_allclose(Z, [[0.05, 0.15], [1, 0], [0, 1]], rtol=1e-6)


@each_model
def test_training_starts_from_init(model):
    A = communities()[0]
    start = np.random.default_rng(0).normal(size=(8, 400)).astype(np.float32).T
    before = start.copy()
    assert_same_bits(fm.embed(A, 8, model=model, epochs=0, init=start), before)
    assert not np.array_equal(fm.embed(A, 8, model=model, epochs=1, init=start), before)
    assert_same_bits(start.copy(), before)
    spectral = fm.embed(A, 8, model="spectral", rng=0)
    assert_same_bits(fm.embed(A, 8, model=model, epochs=0, init="spectral", rng=0), spectral)


@each_model
def test_a_start_on_one_point_spreads(model):
    Z = fm.embed(communities()[0], 2, model=model, epochs=20, init=np.zeros((400, 2)), rng=0)
    assert len(np.unique(Z, axis=0)) > 390


@pytest.mark.parametrize("wrong", [-1, np.nan, np.inf])
def test_bad_weights_are_named(wrong):
    A = sp.csc_array([[0, 1, 1], [1, 0, wrong], [1, 1, 0]])
    for call in (
        lambda: fm.embed(A),
        lambda: fm.embed(A, model="student_t", weighted=True),
        lambda: fm.layout(A, weighted=True),
    ):
        with pytest.raises(ValueError, match=f"weight {float(wrong)} at row 1, column 2"):
            call()
    assert np.isfinite(fm.embed(A, model="spectral", weighted=False)).all()


def test_memory_is_the_embedding_and_little_else():
    A = matrix([5] * 50_000, 50_000)
    tracemalloc.start()
    Z = fm.embed(A, epochs=1, walk_length=5, workers=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.25 * Z.nbytes


@posix_only
def test_ctrl_c_stops_endless_training():
    code = """if True:
        import signal, scipy.sparse as sp, fusedmm as fm
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print(flush=True)
        fm.embed(sp.random(2000, 2000, 0.01), epochs=10**12)
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": tempfile.gettempdir()}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.readline()
        time.sleep(0.5)
        child.send_signal(signal.SIGINT)
        try:
            assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()


def test_progress(capsys):
    A = communities()[0]
    quiet = fm.embed(A, epochs=7, rng=0)
    assert capsys.readouterr() == ("", "")
    assert_same_bits(fm.embed(A, epochs=7, rng=0, progress=True), quiet)
    assert "7/7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"A": sp.csr_array((2, 3))}, ValueError, "expected a square matrix"),
        ({"A": sp.csr_array(([1.0], [7], [0, 1]), (1, 1))}, ValueError, "column index 7"),
        ({"dim": 0}, ValueError, "dim is 0"),
        ({"dim": 2.0}, TypeError, "dim is 2.0"),
        ({"model": "tsne"}, ValueError, "model is 'tsne'"),
        ({"epochs": -1}, ValueError, "epochs is -1"),
        ({"batch_size": 0}, ValueError, "batch_size is 0"),
        ({"negatives": -1}, ValueError, "negatives is -1"),
        ({"negatives": 2**60}, MemoryError, "negatives=1152921504606846976"),
        ({"walk_length": 2**62}, ValueError, "walk_length is"),
        ({"learning_rate": float("nan")}, ValueError, "learning_rate is nan"),
        ({"learning_rate": 1e30, "model": "sigmoid"}, ValueError, "diverged"),
        ({"model": "spectral", "walk_length": 3}, ValueError, "walk_length is 3, but"),
        ({"model": "spectral", "A": sp.csr_array([[1j]])}, TypeError, "expected real weights"),
        ({"weighted": "no"}, TypeError, "weighted is of type str"),
        ({"init": "random"}, ValueError, "init is 'random'"),
        ({"init": np.ones((3, 2))}, ValueError, r"init has shape \(3, 2\); expected \(3, 128\)"),
        ({"init": np.full((3, 128), 1e60)}, ValueError, "init holds 1e.60"),
        ({"init": np.ones((3, 128), complex)}, TypeError, "init has dtype complex"),
        ({"rng": -1}, ValueError, "rng is -1"),
        ({"workers": 0}, ValueError, "workers is 0"),
    ],
)
def test_errors_name_the_argument(options, error, message):
    with pytest.raises(error, match=message):
        fm.embed(**{"A": sp.csr_array(np.ones((3, 3)))} | options)
