"""Time a seeded sample of all ordinary calls beside SciPy or PyTorch, and print the worst first.

The sample crosses the functions with formats, interfaces, dtypes, index widths, memory orders,
widths, sizes and families of matrices.
"""

import argparse
import functools
import random
import re
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import families
import numpy as np
import scipy.sparse
from sweep_calls import OTHERS, PER_EDGE, PRODUCTS, Call, Operands, other_calls, product_calls

from fusedmm._bench.inputs import power_law_graph
from fusedmm._core.timing import race

SIZES = (100, 1_000, 10_000, 100_000, 300_000, 1_000_000, 3_000_000, 10_000_000, 30_000_000)
WIDTHS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 32, 48, 64, 128, 300, 512)
FORMATS = ("csr", "csr", "csc", "coo", "bsr", "dia")
REALS = ("float32", "float64")
# The matrix's dtype, and the dense operand's if that differs.
DTYPES = (
    *(3 * REALS),
    *("complex64", "complex128", "complex128", "int64", "int32", "int8", "bool"),
    *("float64 float32", "float64 complex128", "complex128 float64", "int64 float64"),
    *("bool float32", "int32 int64"),
)
FAMILIES = {
    "power law": lambda size: power_law_graph(size // 12 + 2, size // 2, 0.45),
    "communities": lambda size: families.communities(size // 24 + 2, 24, 300),
    "ratings": lambda size: families.ratings(size // 40 + 2, size // 150 + 2, size),
    "scattered": lambda size: families.scattered(size // 3, size // 3, 3),
    "banded": lambda size: families.banded(size // 14 + 2, 16, 40),
    "grid": lambda size: families.stencil(*[round((size / 7) ** (1 / 3)) + 1] * 3),
}
_MOST_WORK = 2**29  # entries times features
_MOST_STORED = 2**26  # messages' elements, for a peer that stores them


class Case(NamedTuple):
    size: int
    family: str
    layout: str
    block: int
    function: str
    interface: str
    dtypes: str
    index: str
    order: str
    width: int

    def __str__(self) -> str:
        layout = f"{self.layout}{self.block}" if self.layout == "bsr" else self.layout
        width = "" if self.function in ("spmv", "spgemm") else f" {self.width}{self.order}"
        return (
            f"{self.function}{width}, {self.interface}, {layout} {self.index}, "
            f"{self.dtypes}, {self.family} {self.size:,}"
        )

    @property
    def is_large(self) -> bool:
        """Whether a ratio of times counts. For a small case a difference does."""
        return self.size >= 100_000

    @property
    def has_scipy_peer(self) -> bool:
        return self.function in PRODUCTS and self.interface != "torch"

    @property
    def is_feasible(self) -> bool:
        if self.function == "spgemm":
            return self.size <= (300_000 if self.family in ("ratings", "power law") else 3_000_000)
        stores = self.function in ("aggregate", "edgewise") or self.family == "scattered"
        return self.size * self.width <= (_MOST_STORED if stores else _MOST_WORK)


def _drawn(rng: random.Random) -> Case:
    function = rng.choice([*(4 * PRODUCTS), *(5 * ["spmm"]), *OTHERS])
    interfaces = ["matrix", "matrix", "plan"]
    if function in PRODUCTS:
        interfaces += ["accelerate"] if function == "spgemm" else ["accelerate", "P.T", "X @ P"]
    if function in OTHERS and function != "sddmm":
        interfaces.append("torch")
    interface, layout = rng.choice(interfaces), rng.choice(FORMATS)
    return Case(
        rng.choices(SIZES, [3, 3, 3, 4, 4, 4, 2, 1, 0.5])[0],
        "grid" if layout == "dia" else rng.choice(list(FAMILIES)),
        layout,
        rng.choice([1, 2, 3, 4, 6]) if layout == "bsr" else 1,
        function,
        interface,
        rng.choice(DTYPES if function in PRODUCTS and interface != "torch" else REALS),
        rng.choice(["int32", "int32", "int64"]),
        rng.choice("CCF"),
        1 if function in ("spmv", "spgemm", "edge_softmax") else rng.choice(WIDTHS),
    )


def sample(count: int, seed: int) -> list[Case]:
    """Return so many cases, with those of one matrix together."""
    rng, cases = random.Random(seed), set()
    while len(cases) < count:
        if (case := _drawn(rng)).is_feasible:
            cases.add(case)
    return sorted(cases)


@functools.lru_cache(1)
def _structure(size: int, family: str, block: int) -> Any:
    A = FAMILIES[family](max(size // block**2, 12))
    return families.with_unknowns(A, block) if block > 1 else A


def _numbers(shape: tuple[int, ...], name: str) -> Any:
    rng, dtype = np.random.default_rng(0), np.dtype(name)
    if dtype.kind in "bi":
        return rng.integers(1, 4, shape, np.int8).astype(dtype)
    real = rng.random(shape, np.float32) / 4 + 0.01
    return (real * (1 + 0.5j) if dtype.kind == "c" else real).astype(dtype, copy=False)


def operands_of(case: Case) -> Operands:
    A, dtypes = _structure(case.size, case.family, case.block), case.dtypes.split()
    A = scipy.sparse.csr_array((_numbers((A.nnz,), dtypes[0]), A.indices, A.indptr), A.shape)
    A = A.tobsr((case.block, case.block)) if case.layout == "bsr" else A.asformat(case.layout)
    if case.layout == "coo":
        A.coords = tuple(each.astype(case.index) for each in A.coords)
    elif case.layout != "dia":
        A.indices, A.indptr = A.indices.astype(case.index), A.indptr.astype(case.index)
    width = () if case.function == "spmv" else (case.width,)
    X, Y = (np.asarray(_numbers((n, *width), dtypes[-1]), order=case.order) for n in A.shape)
    return Operands(A, X, Y)


def _assert_agree(case: Case, ours: Any, theirs: Any) -> None:
    if scipy.sparse.issparse(ours):
        probe = np.random.default_rng(0).random(ours.shape[1])
        ours, theirs = ours @ probe, theirs @ probe
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.dtype == theirs.dtype, case
    if case.function in PER_EDGE:  # which follow the format's own order
        ours, theirs = np.sort(ours), np.sort(theirs)
    step = len(ours) // 5000 + 1
    np.testing.assert_allclose(ours[::step], theirs[::step], 2e-3, 1e-5, err_msg=str(case))


def calls_of(case: Case) -> tuple[Call, Call]:
    """Return our call and the peer's, once their results have been compared."""
    calls = product_calls if case.has_scipy_peer else other_calls
    ours, theirs = calls(case.function, case.interface, operands_of(case))
    _assert_agree(case, ours(), theirs())
    return ours, theirs


def timed(cases: list[Case]) -> Iterator[tuple[Case, float, float]]:
    """Yield each case with our seconds and the peer's."""
    for case in cases:
        ours, theirs = calls_of(case)
        seconds = race({"ours": ours, "theirs": theirs})
        yield case, seconds["ours"], seconds["theirs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--shown", type=int, default=25)
    options = parser.parse_args()
    cases = [c for c in sample(options.count, options.seed) if re.search(options.only, str(c))]
    found = list(timed(cases))
    large = sorted((b / a, a, str(case)) for case, a, b in found if case.is_large)
    small = sorted((b - a, a, str(case)) for case, a, b in found if not case.is_large)
    if large:
        mean = statistics.geometric_mean(ratio for ratio, *_ in large)
        print(f"{len(large)} large cases are {mean:.2f} times as fast. The worst are:")
    for ratio, seconds, name in large[: options.shown]:
        print(f"{ratio:6.2f} {seconds * 1e3:9.3f} ms  {name}")
    print(f"Of {len(small)} small cases, these take the most microseconds longer:")
    for saved, seconds, name in small[: options.shown]:
        print(f"{-saved * 1e6:6.1f} {seconds * 1e6:9.1f} us  {name}")


if __name__ == "__main__":
    main()
