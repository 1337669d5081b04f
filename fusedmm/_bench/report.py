"""The table that ``fusedmm bench`` and ``fusedmm demo`` print."""

from collections.abc import Iterator, Mapping, Sequence

import scipy.sparse

from fusedmm._core.timing import Timed, fastest, race

from .inputs import random_inputs
from .peers import Peer, Ways
from .works import check_agreement, limit_call, our_calls

LEGEND = (
    "Each ratio is that contender's median time over fusedmm's: above 1, fusedmm is faster.\n"
    "The limit only loads each edge's neighbour row. SciPy runs on one thread, with NumPy for\n"
    "the dot products. Every peer's result agrees with fusedmm's."
)


def agreeing_peers(work: str, ours: Timed, peers: Mapping[str, Ways]) -> dict[str, Timed]:
    """Return the fastest way of each peer that does this work, once its result has been checked."""
    calls = {
        name: fastest({str(k): way for k, way in enumerate(ways[work])})
        for name, ways in peers.items()
        if work in ways
    }
    result = ours()
    for name, call in calls.items():
        check_agreement(work, name, result, call())
    return calls


def table_lines(
    structure: scipy.sparse.csr_array, widths: Sequence[int], peers: Mapping[str, Peer]
) -> Iterator[str]:
    """Time every operation at every width, and yield each line as soon as it is measured."""
    columns = [*peers, "limit"]
    yield f"{'work':<10}{'d':>5}{'fusedmm':>13}" + "".join(f"{name:>9}" for name in columns)
    for width in widths:
        inputs = random_inputs(structure, width)
        ways = {name: peer(inputs) for name, peer in peers.items()}
        limit = limit_call(inputs)
        for work, ours in our_calls(inputs).items():
            seconds = race({"fusedmm": ours, **agreeing_peers(work, ours, ways), "limit": limit})
            ratios = (
                f"{seconds[name] / seconds['fusedmm']:.2f}x" if name in seconds else "-"
                for name in columns
            )
            yield (
                f"{work:<10}{width:>5}{seconds['fusedmm'] * 1e3:>10.3f} ms"
                + "".join(f"{ratio:>9}" for ratio in ratios)
            )
