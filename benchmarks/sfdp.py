"""Graphviz's sfdp as a peer, with nothing to do but place the vertices."""

import subprocess
from pathlib import Path

import numpy as np
import scipy.sparse


def write_dot(A: scipy.sparse.csr_array, path: Path) -> None:
    lines = [f"{vertex};" for vertex in range(A.shape[0])]
    lines += map("{}--{};".format, *scipy.sparse.triu(A + A.T, 1).nonzero())
    settings = 'overlap=true; splines=none; node [shape=point, label=""];'
    path.write_text("\n".join(["graph {", settings, *lines, "}"]), encoding="utf-8")


def layout(path: Path, seed: int = 1) -> np.ndarray:
    command = ["sfdp", "-Tplain", f"-Gstart={seed}", path]
    text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    nodes = (line.split() for line in text.splitlines() if line.startswith("node "))
    return np.array([fields[2:4] for fields in nodes], np.float64)
