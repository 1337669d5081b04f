"""The tables of the layers under `fuse`."""

from collections.abc import Iterator, Sequence
from typing import Any

from figures import cases, costs, inverted, over, speed_ups, table

_WITH_FAULTS = ", with page faults"


def _over_the_faster(runs: Sequence[Any], work: str) -> dict[str, float]:
    return {case["case"]: min(case["ratios"].values()) for case in cases(runs, work)}


def _on(graph: str, figures: dict[str, float]) -> dict[str, float]:
    return {case.split("; ")[0]: x for case, x in figures.items() if case.endswith(graph)}


def gains_by_graph(runs: Sequence[Any]) -> dict[str, dict[str, float]]:
    """Return each layer's gain over PyG, by graph and by the allocator's setting."""
    return {
        f"{graph}{faults}": found
        for faults in ("", _WITH_FAULTS)
        for graph in ("tolokers", "blogcatalog")
        if (found := _on(graph, _over_the_faster(runs, f"fused layer{faults}")))
    }


def layer_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    columns = gains_by_graph(runs)
    seconds = _on("tolokers", {c["case"]: c["seconds"] for c in cases(runs, "fused layer")})
    yield ["Layer", "tolokers, ms", *columns]
    for name, own in seconds.items():
        yield [name, f"{own * 1e3:.0f}", *(f"{each[name]:.1f}" for each in columns.values())]


def first_call_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Layer", "First step, s", "In a later process", "The second step", "Extra MB", "PyG's"]
    for case in cases(runs, "first call"):
        sizes = (f"{case['extra_bytes'][name] / 1e6:,.0f}" for name in ("fusedmm", "PyG"))
        yield [case["case"], *(f"{case[key]:.2f}" for key in ("first", "later", "second")), *sizes]


def epoch_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["An epoch of", "fusedmm, s", "PyG's time over it"]
    for case in cases(runs, "sampled epoch"):
        yield [case["case"], f"{20 * case['seconds']:.1f}", f"{case['ratios']['PyG']:.2f}"]


def sampling_rows(runs: Sequence[Any], work: str, title: str, scale: float) -> Iterator[list[str]]:
    yield [title, "fusedmm, ms", "PyG's time over it"]
    for case in cases(runs, work):
        gain = min(case["ratios"].values())
        yield [case["case"], f"{case['seconds'] * scale:.1f}", f"{gain:.1f}"]


def score_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Model", "Test ROC AUC", "Epoch, ms"]
    for case in cases(runs, "edge features"):
        for name, (score, seconds) in case["outcomes"].items():
            yield [name, f"{score:.3f}", f"{seconds * 1e3:,.0f}"]


def typed_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Edges and weights", "fusedmm, ms", "PyG's time over it"]
    for case in cases(runs, "typed edges"):
        yield [case["case"], f"{case['seconds'] * 1e3:.0f}", f"{case['ratios']['PyG']:.1f}"]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    small = {
        "a step on 32 molecules": inverted(over(runs, "molecules", "PyG")),
        "inference on one": inverted(over(runs, "one molecule", "PyG")),
    }
    networks = {kind: over(runs, f"{kind} on molecules", "PyG") for kind in ("GAT", "GINE")}
    return {
        "molecule-nets": [speed_ups(networks)],
        "typed-edges": [table(typed_rows(runs))],
        "fused": [speed_ups(gains_by_graph(runs))],
        "fused-layers": [table(layer_rows(runs))],
        "first-calls": [table(first_call_rows(runs))],
        "small-graphs": [costs(small)],
        "sampled": [table(epoch_rows(runs))],
        "typed-sampling": [table(sampling_rows(runs, "sampling", "A batch of", 1e3 / 10))],
        "negatives": [table(sampling_rows(runs, "negatives", "Work", 1e3))],
        "edge-features": [table(score_rows(runs))],
    }
