"""Shuffled graphs after `reorder`, beside the same graphs in their first order."""

import functools

import families
import pytest
import suite
from scipy.sparse.csgraph import reverse_cuthill_mckee

import fusedmm as fm
from fusedmm._bench.inputs import random_inputs
from fusedmm._core.timing import race as medians


def product_on(A, width):
    inputs = random_inputs(A, width)
    return functools.partial(fm.spmm, inputs.A, inputs.Y)


@pytest.mark.parametrize("width", suite.WIDTHS)
@pytest.mark.parametrize("name", ["dblp-2010", "cnr-2000", "wave", "bcsstk32", "communities"])
def test_reordered(race, benchmark, name, width):
    is_planted = name == "communities"
    A = families.communities(250_000, 20, 500, 1 / 8) if is_planted else suite.graph(name)
    shuffled = families.shuffled(A)
    order, banded = fm.reorder(shuffled), reverse_cuthill_mckee(shuffled)
    others = {"original": A, "shuffled": shuffled, "RCM": shuffled[banded][:, banded]}
    calls = {label: product_on(matrix, width) for label, matrix in others.items()}
    race("reorder", f"{name}, {width}", product_on(shuffled[order][:, order], width), calls, 9)
    benchmark.extra_info["reordering"] = medians({"": lambda: fm.reorder(shuffled)})[""]
