"""Whole solvers on a plan, planning included, beside the same call on the SciPy matrix."""

import functools

import families
import numpy as np
import pytest
import suite
from jobs import JOBS

import fusedmm as fm

GRIDS = {"2-D grid": (300, 300), "3-D grid": (60, 60, 60)}


@functools.cache
def matrix(name):
    return families.stencil(*GRIDS[name]) if name in GRIDS else suite.matrix(name)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("name", [*suite.MATRICES, *GRIDS])
def test_job(race, name, job):
    matrix_from, solve = JOBS[job]
    A = matrix_from(matrix(name))
    ours, theirs = solve(fm.plan(A)), solve(A)
    assert np.linalg.norm(ours - theirs) <= 1e-2 * np.linalg.norm(theirs)
    race(job, name, lambda: solve(fm.plan(A)), {"SciPy": lambda: solve(A)})
