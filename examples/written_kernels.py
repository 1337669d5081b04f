"""Feeds two ready-made kernels to `tune` as a model would: python written_kernels.py FOLDER

The folder holds wang4.npz and bcsstk32.npz, SciPy's form of two SuiteSparse matrices.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp

import fusedmm as fm

KERNELS = Path(__file__).parent / "kernels"
CASES = [
    ("wang4", fm.spmv, (), np.float64),
    ("bcsstk32", fm.spmm, (32,), np.float32),
    ("bcsstk32", fm.spmm, (128,), np.float32),
]


def replying_with(code: str) -> fm.Agent:
    """An agent is any function from messages to text. This one skips the plans."""
    return fm.Agent(lambda messages: f"```c\n{code}\n```", rounds=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, fn, width, dtype in CASES:
        A = sp.load_npz(folder / f"{name}.npz").astype(dtype)
        X = np.random.default_rng(0).standard_normal((A.shape[1], *width), dtype)
        code = (KERNELS / f"{name}_{fn.__name__}.c").read_text(encoding="utf-8")
        explanation = fm.tune(fn, A, X, budget=120, agent=replying_with(code)).explain()
        print(name, *explanation.partition("the agent's search")[2].splitlines()[:3], sep="\n  ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        os.environ["FUSEDMM_CACHE_DIR"] = empty  # so that each run measures
        main()
