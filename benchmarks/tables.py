"""The manual's tables, from the runs in results.json."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from figures import cases, ratios, table, verdict


class Target(NamedTuple):
    text: str
    work: str
    other: str
    goal: float | None = None
    is_cost: bool = False  # the figure is a time that should be small, not a speed-up
    inverted: bool = False  # the figure is our time over the other's
    without: str | None = None


def pattern(label: str, goal: float | None) -> Target:
    return Target(f'``{label}``: time over "sigmoid"', "patterns", label, goal, is_cost=True)


TARGETS = [
    Target("``spmm`` over MKL, cora left out", "spmm", "MKL", 1.15, without="cora"),
    Target("``spmm`` over SciPy", "spmm", "SciPy", 5),
    Target("``spmm`` over PyTorch", "spmm", "PyTorch"),
    Target("``spmm`` over DGL", "spmm", "DGL"),
    Target('``spmm(reduce="max")`` over PyTorch', "spmm max", "PyTorch", 2.5),
    Target("``sddmm`` over PyTorch", "sddmm", "PyTorch", 2),
    Target('"sigmoid" over PyTorch\'s two steps', "sigmoid", "PyTorch", 4),
    Target('"sigmoid" over DGL', "sigmoid", "DGL", 15),
    Target('"sigmoid": time over the limit', "sigmoid", "limit", 2.5, is_cost=True, inverted=True),
    pattern("student_t", 1.2),
    pattern("linlog", 2),
    pattern("add,none,relu,none,sum", 2),
    pattern("min,none,leaky_relu,add_vec,min", 2),
    pattern("min,dot,linlog,mul_vec,min", 2),
    pattern("mul,none,sigmoid,mul_col,sum", None),
    pattern("min,none,linlog,mul_col,min", None),
    Target("d = 100: time over d = 128", "d = 100", "d = 128", 1, is_cost=True, inverted=True),
    Target("bfloat16 ``spmm`` over float32", "bfloat16 spmm", "float32", 1.4),
    Target('bfloat16 "sigmoid" over float32', "bfloat16 sigmoid", "float32", 1.4),
    Target("two threads over one", "two threads", "one thread", 1.7),
    Target("the same, one row with 90% of the edges", "two threads, hub", "one thread", 1.7),
]
ATTENTION_TARGETS = [
    Target("one head over DGL's three steps", "attention", "DGL", 12),
    *(
        Target(f'{label}: time over "sigmoid"', "attention variants", label, goal, is_cost=True)
        for label, goal in {
            "one head": 1.4,
            "one head, V apart": None,
            "eight heads, V apart": None,
        }.items()
    ),
]
FUNCTION_TARGETS = [
    Target(
        f"{work} as a function: time over the built-in", f"{work} as a function", "built-in", 1.25,
        is_cost=True, inverted=True, without="cora",
    )
    for work in ("sigmoid", "attention")
]  # fmt: skip


def target_rows(runs: Sequence[Any], targets: Sequence[Target]) -> Iterator[list[str]]:
    yield ["Figure", "Mean", "Worst case", "Target"]
    for target in targets:
        figures = {
            case: 1 / ratio if target.inverted else ratio
            for case, ratio in ratios(runs, target.work, target.other).items()
            if case.split(",")[0] != target.without
        }
        mean = statistics.geometric_mean(figures.values())
        worst = (max if target.is_cost else min)(figures, key=figures.__getitem__)
        digits = 3 if target.goal and abs(mean - target.goal) < 0.005 else 2
        yield [
            target.text,
            f"{mean:.{digits}f}",
            f"{figures[worst]:.2f} ({worst})",
            verdict(mean, target.goal, target.is_cost),
        ]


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
    yield ["Layer, graph", "fusedmm, ms", "PyG on ``edge_index``", "PyG on CSR"]
    for case in sorted(cases(runs, "layer"), key=lambda case: case["case"].split(", ")[::-1]):
        layer, graph = case["case"].split(", ")
        goals = {"blogcatalog": (12, 2.5)}.get(graph, (1, 1))
        if not layer.startswith(("GCN", "SAGE")):
            goals = {"blogcatalog": 15, "dblp-2010": 3}.get(graph, 1), None
        found = (case["ratios"].get(peer) for peer in ("PyG", "PyG on CSR"))
        figures = (
            "" if ratio is None else f"{ratio:.1f} ({verdict(ratio, goal)})"
            for ratio, goal in zip(found, goals, strict=True)
        )
        yield [case["case"], f"{case['seconds'] * 1e3:,.0f}", *figures]


def layer_memory_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Extra memory", "fusedmm, MB", "PyG, MB", "Ratio"]
    for case in cases(runs, "layer memory"):
        ours, theirs = (case["extra_bytes"][name] / 1e6 for name in ("fusedmm", "PyG"))
        ratio = f"{theirs / ours:.1f} ({verdict(theirs / ours, 10)})"
        yield [case["case"], f"{ours:,.0f}", f"{theirs:,.0f}", ratio]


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
    yield ["Figure", "fusedmm", "Ratio", "Target"]
    for case in cases(runs, "epoch"):
        for peer in ("PyTorch", "DGL"):
            ratio = ratios(runs, "epoch", peer)[case["case"]]
            text = f"an epoch of {case['case']}: the {peer} loop's time over ours"
            yield [text, f"{case['seconds'] * 1e3:.2f} ms", f"{ratio:.1f}", verdict(ratio, 30)]
    for case in cases(runs, "pair"):
        text = f'a pair of {case["case"]}: time over an edge of "student_t"'
        ratio = 1 / case["ratios"]["kernel"]
        yield [text, f"{case['seconds'] * 1e9:.0f} ns", f"{ratio:.2f}", verdict(ratio, 1.2, True)]
    for case in cases(runs, "reading"):
        text, ratio = f"reading {case['case']}: time over pandas", 1 / case["ratios"]["pandas"]
        yield [text, f"{case['seconds']:.1f} s", f"{ratio:.2f}", verdict(ratio, 3, True)]


def growth_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Vertices", "Epoch, ms", "Pair, ns", "Memory"]
    for case in cases(runs, "growth"):
        times = f"{case['seconds'] * 1e3:.0f}", f"{case['seconds'] / case['pairs'] * 1e9:.0f}"
        yield [case["case"], *times, f"{case['memory']:.2f}"]


def quality_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    goals = {
        "defaults": {"cora": 0.78, "citeseer": 0.51, "pubmed": 0.79},
        "walks": {"cora": 0.8, "citeseer": 0.55, "pubmed": 0.8, "blogcatalog": 0.35},
    }
    yield ["Setting, graph", "Seconds", "Macro-F1", "Micro-F1", "Target"]
    for case in cases(runs, "quality"):
        (micro, macro), (setting, graph) = case["f1"], case["case"].split(", ")
        goal = verdict(micro, goals.get(setting, {}).get(graph))
        yield [case["case"], f"{case['seconds']:.1f}", f"{macro:.3f}", f"{micro:.3f}", goal]


def function_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Function, pass", "fusedmm, ms", "PyTorch", "``torch.compile``"]
    for work, label, goals in (("forward", "forward", (10, 2)), ("step", "both", (5, None))):
        for case in cases(runs, f"function {work}"):
            found = (case["ratios"][peer] for peer in ("PyTorch", "torch.compile"))
            figures = (
                f"{r:.1f} ({verdict(r, goal)})" for r, goal in zip(found, goals, strict=True)
            )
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
        costs = (case["first"], 2, 2), (case["later"] * 1e3, 50, 0), (case["call"] * 1e6, 200, 0)
        yield [
            f"``{case['case']}``",
            f"{case['seconds'] * 1e3:.1f}",
            f"{case['extra_bytes'] / 1e6:.0f}",
            *(f"{x:.{digits}f}{'' if x < goal else ', **missed**'}" for x, goal, digits in costs),
        ]


def tile_rows(runs: Sequence[Any]) -> Iterator[list[str]]:
    yield ["Function, graph", "Tiles of 16", "32", "64"]
    for case in cases(runs, "feature tiles"):
        yield [case["case"], *(f"{1 / case['ratios'][tile]:.2f}" for tile in ("16", "32", "64"))]


def pages(runs: Sequence[Any]) -> dict[str, list[str]]:
    """The sections of each file that the manual includes."""
    return {
        "targets": [table(target_rows(runs, TARGETS)), table(overhead_rows(runs))],
        "cases": [
            f".. rubric:: {work}\n\n{table(case_rows(runs, work))}"
            for work in ("spmm", "spmm max", "sddmm", "sigmoid")
        ],
        "functions": [table(target_rows(runs, FUNCTION_TARGETS))],
        "scatter": [table(function_rows(runs))],
        "gallery": [table(gallery_rows(runs))],
        "tiles": [table(tile_rows(runs))],
        "layers": [table(layer_rows(runs)), table(layer_memory_rows(runs))],
        "training": [table(training_rows(runs))],
        "epochs": [table(epoch_rows(runs))],
        "growth": [table(growth_rows(runs))],
        "quality": [table(quality_rows(runs))],
        "attention": [
            table(target_rows(runs, ATTENTION_TARGETS)),
            table(case_rows(runs, "attention")),
        ],
    }
