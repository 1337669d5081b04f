"""The manual's tables, from the runs in results.json."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from figures import cases, costs, inverted, over, ratios, speed_ups, table


def kernel_summaries(runs: Sequence[Any]) -> list[str]:
    peers = {
        **{f"``spmm`` as {peer}": ("spmm", peer) for peer in ("SciPy", "MKL", "PyTorch", "DGL")},
        '``spmm(reduce="max")`` as PyTorch': ("spmm max", "PyTorch"),
        "``sddmm`` as PyTorch": ("sddmm", "PyTorch"),
        '"sigmoid" as PyTorch\'s two steps': ("sigmoid", "PyTorch"),
        '"sigmoid" as DGL': ("sigmoid", "DGL"),
        "``spmm`` in bfloat16 as in float32": ("bfloat16 spmm", "float32"),
        '"sigmoid" in bfloat16 as in float32': ("bfloat16 sigmoid", "float32"),
        "two threads as one": ("two threads", "one thread"),
        "the same, where one row has 90% of the edges": ("two threads, hub", "one thread"),
    }
    patterns = cases(runs, "patterns")[0]["ratios"]
    own = {
        '"sigmoid" as the limit': inverted(over(runs, "sigmoid", "limit")),
        **{f'``{name}`` as "sigmoid"': over(runs, "patterns", name) for name in patterns},
        "d = 100 as d = 128": inverted(over(runs, "d = 100", "d = 128")),
    }
    return [speed_ups({text: over(runs, *peer) for text, peer in peers.items()}), costs(own)]


def attention_summaries(runs: Sequence[Any]) -> list[str]:
    variants = cases(runs, "attention variants")[0]["ratios"]
    return [
        speed_ups({"one head as DGL's three steps": over(runs, "attention", "DGL")}),
        costs({f'{n} as "sigmoid"': over(runs, "attention variants", n) for n in variants}),
    ]


def function_summary(runs: Sequence[Any]) -> str:
    works = "sigmoid as a function", "attention as a function"
    return costs({f"{w} as the built-in": inverted(over(runs, w, "built-in")) for w in works})


def case_rows(runs: Sequence[Any], work: str) -> Iterator[list[str]]:
    others = {
        name: ratios(runs, work, name) for name in ("SciPy", "MKL", "PyTorch", "DGL", "limit")
    }
    others = {name: found for name, found in others.items() if found}
    yield ["Graph, d", "fusedmm, ms", *others]
    for case in cases(runs, work):
        figures = (f"{found[case['case']]:.2f}" for found in others.values())
        yield [case["case"], f"{case['seconds'] * 1e3:.3g}", *figures]


def overhead_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Figure", "Measured", "Beside"]
    for case in cases(runs, "100 edges") + cases(runs, "memory"):
        if case["work"] == "100 edges":
            microseconds = case["seconds"] * 1e6
            scipy = f"SciPy's ``@``: {microseconds * case['ratios']['SciPy']:.1f} µs"
            yield [f"{case['case']} on a 100-edge plan", f"{microseconds:.1f} µs", scipy]
        else:
            yield [
                f"extra memory, ``{case['case']}``, dense-social, 128",
                f"{case['extra_bytes'] / 1e6:,.0f} MB",
                f"its messages: {case['message_bytes'] / 1e6:,.0f} MB",
            ]


def layer_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Layer, graph", "fusedmm, ms", "PyG on ``edge_index``", "PyG on CSR", "Faults"]
    with_faults = {
        c["case"]: min(c["ratios"].values()) for c in cases(runs, "layer, with page faults")
    }
    for case in sorted(cases(runs, "layer"), key=lambda case: case["case"].split(", ")[::-1]):
        found = (case["ratios"].get(peer) for peer in ("PyG", "PyG on CSR"))
        figures = ("" if x is None else f"{x:.1f}" for x in (*found, with_faults.get(case["case"])))
        yield [case["case"], f"{case['seconds'] * 1e3:,.0f}", *figures]


def layer_memory_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Extra memory", "fusedmm, MB", "PyG, MB", "Ratio"]
    for case in cases(runs, "layer memory"):
        ours, theirs = (case["extra_bytes"][name] / 1e6 for name in ("fusedmm", "PyG"))
        yield [case["case"], f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.1f}"]


def training_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Model", "Mean accuracy", "Range", "Epoch, ms", "Inference, ms"]
    for case in cases(runs, "training"):
        for library, found in case["outcomes"].items():
            accuracies = found["accuracies"]
            yield [
                f"{case['case']}, {library}",
                f"{statistics.mean(accuracies):.3f}",
                f"{min(accuracies):.3f} to {max(accuracies):.3f}",
                *(f"{found[part] * 1e3:.1f}" for part in ("epoch", "inference")),
            ]


def epoch_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Figure", "fusedmm", "Ratio"]
    for case in cases(runs, "epoch"):
        for peer in ("PyTorch", "DGL"):
            ratio = ratios(runs, "epoch", peer)[case["case"]]
            text = f"an epoch of {case['case']}: the {peer} loop's time over ours"
            yield [text, f"{case['seconds'] * 1e3:.2f} ms", f"{ratio:.1f}"]
    for case in cases(runs, "pair"):
        text = f'a pair of {case["case"]}: time over an edge of "student_t"'
        ratio = 1 / case["ratios"]["kernel"]
        yield [text, f"{case['seconds'] * 1e9:.0f} ns", f"{ratio:.2f}"]
    for case in cases(runs, "reading"):
        text, ratio = f"reading {case['case']}: time over pandas", 1 / case["ratios"]["pandas"]
        yield [text, f"{case['seconds']:.1f} s", f"{ratio:.2f}"]


def growth_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Vertices", "Epoch, ms", "Pair, ns", "Memory"]
    for case in cases(runs, "growth"):
        times = f"{case['seconds'] * 1e3:.0f}", f"{case['seconds'] / case['pairs'] * 1e9:.0f}"
        yield [case["case"], *times, f"{case['memory']:.2f}"]


def function_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Function, pass", "fusedmm, ms", "PyTorch", "``torch.compile``"]
    for work, label in (("forward", "forward"), ("step", "both")):
        for case in cases(runs, f"function {work}"):
            figures = (f"{case['ratios'][peer]:.1f}" for peer in ("PyTorch", "torch.compile"))
            yield [f"``{case['case']}``, {label}", f"{case['seconds'] * 1e3:.1f}", *figures]


def gallery_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield [
        "Function",
        "Run, ms",
        "Extra MB",
        "First call, s",
        "Later process, ms",
        "Later call, µs",
    ]
    for case in cases(runs, "gallery"):
        yield [
            f"``{case['case']}``",
            f"{case['seconds'] * 1e3:.1f}",
            f"{case['extra_bytes'] / 1e6:.0f}",
            f"{case['first']:.2f}",
            f"{case['later'] * 1e3:.0f}",
            f"{case['call'] * 1e6:.0f}",
        ]


def tile_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Function, graph", "Tiles of 16", "32", "64"]
    for case in cases(runs, "feature tiles"):
        yield [case["case"], *(f"{1 / case['ratios'][tile]:.2f}" for tile in ("16", "32", "64"))]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    """The sections of each file that the manual includes."""
    return {
        "kernels": [*kernel_summaries(runs), table(overhead_rows(runs))],
        "cases": [
            f".. rubric:: {work}\n\n{table(case_rows(runs, work))}"
            for work in ("spmm", "spmm max", "sddmm", "sigmoid")
        ],
        "functions": [function_summary(runs)],
        "scatter": [table(function_rows(runs))],
        "gallery": [table(gallery_rows(runs))],
        "tiles": [table(tile_rows(runs))],
        "layers": [table(layer_rows(runs)), table(layer_memory_rows(runs))],
        "training": [table(training_rows(runs))],
        "epochs": [table(epoch_rows(runs))],
        "growth": [table(growth_rows(runs))],
        "attention": [*attention_summaries(runs), table(case_rows(runs, "attention"))],
    }
