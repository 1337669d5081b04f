"""The graph suite beside whichever peers are installed, and the limit."""

import pytest
import suite

from fusedmm._bench.inputs import random_inputs
from fusedmm._bench.peers import installed_peers
from fusedmm._bench.report import agreeing_peers
from fusedmm._bench.works import limit_call, our_calls


@pytest.fixture(scope="session")
def peers(request):
    wanted = request.config.getoption("--peers")
    return {name: peer for name, peer in installed_peers().items() if not wanted or name in wanted}


@pytest.fixture(
    scope="module",
    params=[(name, width) for name in suite.GRAPHS for width in suite.WIDTHS],
    ids=lambda case: "{}-{}".format(*case),
)
def case(request, peers):
    name, width = request.param
    inputs = random_inputs(suite.graph(name), width)
    ways = {peer: prepare(inputs) for peer, prepare in peers.items()}
    if "SciPy" in ways:  # its other works are NumPy loops, slower than any real peer
        ways["SciPy"] = {"spmm": ways["SciPy"]["spmm"]}
    return f"{name}, {width}", our_calls(inputs), ways, limit_call(inputs)


@pytest.mark.parametrize("work", ["spmm", "spmm max", "sddmm", "sigmoid", "attention"])
def test_beside_peers(race, case, work):
    label, ours, ways, limit = case
    others = agreeing_peers(work, ours[work], ways)
    if not others:
        pytest.skip("no chosen peer does this work")
    race(work, label, ours[work], {**others, "limit": limit})
