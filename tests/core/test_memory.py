"""A request that is too large for the memory is refused by an error that names the argument."""

import numpy as np
import pytest
import scipy.sparse as sp
from support import linux_only, printed_by

import fusedmm as fm
from fusedmm._cli import main
from fusedmm._core import system

HUGE = 10**15  # more bytes than any process can address
RING = sp.csr_array(np.roll(np.eye(50, dtype=np.float32), 1, axis=1))
WIDE = np.broadcast_to(np.float32(1), (50, HUGE))
NARROW = np.ones((50, 4), np.float32)


def one_entry(rows, columns):
    return sp.coo_array((np.ones(1, np.float32), ([0], [columns - 1])), (rows, columns))


TALL = f"of shape ({HUGE}, 50)"
CALLS = {
    "dim": (lambda: fm.embed(RING, HUGE), f"dim={HUGE}"),
    "negatives": (
        lambda: fm.embed(RING, model="student_t", negatives=HUGE),
        f"negatives={HUGE}",
    ),
    "walk_length": (
        lambda: fm.embed(RING, model="student_t", walk_length=HUGE),
        f"walk_length={HUGE}",
    ),
    "COO": (lambda: fm.plan(one_entry(HUGE, 50)), f"A {TALL}"),
    "CSC": (lambda: fm.spmm(one_entry(HUGE, 50).tocsc(), NARROW), f"A {TALL}"),
    "DOK": (lambda: fm.plan(one_entry(HUGE, 50).todok()), f"A {TALL}"),
    "transpose": (lambda: fm.plan(one_entry(50, HUGE)).T @ NARROW, f"transpose of A {TALL}"),
    "accelerate": (lambda: fm.accelerate(one_entry(HUGE, 50)), f"M {TALL}"),
    "B": (lambda: fm.spgemm(one_entry(50, HUGE), one_entry(HUGE, 50)), f"B {TALL}"),
    "spmm": (lambda: fm.spmm(RING, WIDE), f"X of shape (50, {HUGE})"),
    "attention": (lambda: fm.attention(RING, NARROW, NARROW, WIDE), f"V of shape (50, {HUGE})"),
    "tune": (lambda: fm.tune(fm.spmm, RING, WIDE), f"X of shape (50, {HUGE})"),
}


@pytest.mark.parametrize(("call", "named"), CALLS.values(), ids=CALLS)
def test_the_error_names_the_argument(call, named):
    with pytest.raises(MemoryError) as raised:
        call()
    assert named in str(raised.value)


@pytest.mark.parametrize("call", [fm.embed, fm.layout, fm.reorder, lambda A: fm.partition(A, 2)])
def test_too_many_vertices_are_refused_before_the_work(call, monkeypatch):
    monkeypatch.setattr(system, "memory_bytes", lambda: 5 * 10**7)
    with pytest.raises(MemoryError, match=r"A of shape \(2000000, 2000000\).* takes at least"):
        call(one_entry(2 * 10**6, 2 * 10**6))


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_a_command_names_its_width(command, tmp_path, capsys):
    sp.save_npz(tmp_path / "A.npz", RING)
    assert main([command, str(tmp_path / "A.npz"), "--width", str(HUGE)]) == 1
    assert f"--width={HUGE}" in capsys.readouterr().err


@linux_only
def test_under_a_limit_on_the_data():
    code = """
        import resource, numpy as np, scipy.sparse as sp, fusedmm as fm
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)
        A, X = sp.csr_array(np.ones((10**5, 1))), np.ones((1, 10**4))
        for call in (
            lambda: fm.embed(sp.csr_array(np.ones((100, 100))), 10**7),
            lambda: fm.spmm(A, X),
            lambda: fm.edgewise(A, lambda y: 2 * y, fm.cols(X)),
        ):
            try:
                call()
            except MemoryError as error:
                print(error)
    """
    lines = printed_by(code, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1").splitlines()
    assert "dim=10000000: that takes at least 4.0 GB" in lines[0]
    assert "A of shape (100000, 1) and X of shape (1, 10000)" in lines[1]
    assert "operand 0 of shape (1, 10000)" in lines[2]
