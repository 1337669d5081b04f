import importlib
import json
import re

import pytest
import reference
from support import ROOT, assert_close

README = (ROOT / "README.md").read_text(encoding="utf-8")
PERFORMANCE = ROOT / "docs" / "performance"


@pytest.fixture
def publisher(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("readme")


@pytest.fixture
def runs():
    return json.loads((PERFORMANCE / "results.json").read_text(encoding="utf-8"))


def test_the_example_computes_what_its_comments_say():
    (code,) = re.findall(r"```python\n(import .*?)```", README, re.S)
    names = {}
    exec(code, names)
    A, X = names["A"], names["X"]
    assert_close(names["H"], reference.spmm(A, X, "max"))
    assert_close(names["Z"], reference.fusedmm(A, X, X, "sigmoid"))


def test_the_gains_are_the_published_ones(publisher, runs):
    assert publisher.gains(runs) in README


def test_the_chart_shows_the_published_figures(publisher, runs):
    chart = (PERFORMANCE / "peers.svg").read_text(encoding="utf-8")
    bars = [x for peers in publisher.panels(runs).values() for x in sorted([1, *peers.values()])]
    assert re.findall(r">([\d.]+×)<", chart) == [publisher.times(ratio) for ratio in bars]
