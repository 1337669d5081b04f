"""The bar that spgemm, embed and layout show."""

import contextlib
from collections.abc import Callable, Iterator

from .forks import between_forks

Advance = Callable[[int], object]


@contextlib.contextmanager
def progress_bar(is_shown: bool, total: int, unit: str) -> Iterator[Advance]:
    """Yield a function that adds steps. Each use of tqdm takes a lock that all its bars share."""
    if not is_shown:
        yield lambda steps: None
        return
    with between_forks():
        from tqdm import tqdm  # here, to keep `import fusedmm` light

        bar = tqdm(total=total, unit=unit, unit_scale=total >= 100_000)
    try:
        yield between_forks()(bar.update)
    finally:
        with between_forks():
            bar.close()
