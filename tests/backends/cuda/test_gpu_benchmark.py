"""A rehearsal of the benchmark, so that it is whole on the day that a GPU is at hand."""

import importlib
import json
import types

import pytest
from gpu_support import cupy, needs_shim
from support import ROOT

from fusedmm._backends.cuda import candidates
from fusedmm._bench.inputs import power_law_graph
from fusedmm._planning.strategies import Mapping


@needs_shim
def test_every_case_runs_and_agrees_with_its_peer(device, monkeypatch, tmp_path):
    pytest.importorskip("torch_geometric")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.delenv("FUSEDMM_DATA", raising=False)
    benchmark = importlib.import_module("on_gpu")
    small = {"power law": lambda: power_law_graph(20, 40, 0.5)}
    for name, value in {"DEVICE": device, "WIDTHS": (32,), "_STAND_INS": small}.items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setattr(benchmark.suite, "GENERATED", {})
    monkeypatch.setattr(candidates, "mappings_for", lambda work: [Mapping(), Mapping(cusparse=1)])
    pool = types.SimpleNamespace(free_all_blocks=int, total_bytes=int)
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool, raising=False)
    for name in ("reset_peak_memory_stats", "memory_allocated", "max_memory_allocated"):
        monkeypatch.setattr(benchmark.torch.cuda, name, int)

    headline_cases, saved = benchmark.headline_cases, []

    def watched():
        for case in headline_cases():
            yield case
            saved.append(len(json.loads((tmp_path / "gpu.json").read_bytes())["cases"]))

    monkeypatch.setattr(benchmark, "headline_cases", watched)
    status = benchmark.main([str(tmp_path / "gpu.json")])
    report = json.loads((tmp_path / "gpu.json").read_text(encoding="utf-8"))
    assert [case for case in report["cases"] if "error" in case] == []
    assert saved == [1, 2, 3]
    assert (status, report["is_complete"]) == (0, True)
    assert [case["work"] for case in report["cases"][:3]] == ["spmm", "spmv", "spgemm"]
    assert all(case["wall_seconds"].keys() == case["seconds"].keys() for case in report["cases"])
    works = ("GAT step", "spmv", "spgemm", "spmm", "sigmoid", "attention")
    assert {f"{work}, own" for work in works} < set(report["summary"])


@needs_shim
def test_a_missing_file_or_peer_ends_only_its_case(monkeypatch, tmp_path):
    pytest.importorskip("torch_geometric")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("FUSEDMM_DATA", str(tmp_path))
    benchmark = importlib.import_module("on_gpu")
    monkeypatch.setattr(benchmark.suite, "GRAPHS", ("absent",))
    monkeypatch.setattr(benchmark.suite, "MATRICES", ("lost",))
    assert benchmark.main([str(tmp_path / "gpu.json"), "headline"]) == 1
    report = json.loads((tmp_path / "gpu.json").read_text(encoding="utf-8"))
    assert (report["is_complete"], len(report["cases"])) == (True, 4)
    assert benchmark.summary([{"work": "spmm", "seconds": {"own": 1.0}}]) == {}
