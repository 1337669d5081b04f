"""The bar that embed and layout show."""

import contextlib
from collections.abc import Callable, Iterator

Advance = Callable[[int], object]


@contextlib.contextmanager
def progress_bar(is_shown: bool, total: int, unit: str) -> Iterator[Advance]:
    if not is_shown:
        yield lambda steps: None
        return
    from tqdm import tqdm  # here, to keep `import fusedmm` light

    with tqdm(total=total, unit=unit, unit_scale=total >= 100_000) as bar:
        yield bar.update
