"""The number of a rank's vertices or edges, which may size a tensor but not enter a formula."""

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal


class _Thread(threading.local):
    is_in_model = is_local = False


_thread = _Thread()


def is_local() -> bool:
    """Return whether this thread is within ``G.local()``."""
    return _thread.is_local


def is_checking() -> bool:
    """Return whether work that sees only one rank is refused on this thread."""
    return _thread.is_in_model and not _thread.is_local


@contextlib.contextmanager
def within(state: Literal["is_in_model", "is_local"]) -> Iterator[None]:
    """Put this thread in a fused model's call, or in ``G.local()``."""
    outer = getattr(_thread, state)
    setattr(_thread, state, True)
    try:
        yield
    finally:
        setattr(_thread, state, outer)


def one_rank_error(what: str) -> ValueError:
    """Return the error for work whose result would differ from one process's."""
    return ValueError(
        f"{what} would see only this rank's vertices or edges, and cannot be followed across "
        "ranks; if that is what you mean, put it inside `with G.local():`"
    )


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """Return an operator of a count, and its mirror image."""

    def applied(left: Any, right: Any) -> Any:
        if not (isinstance(left, int | float) and isinstance(right, int | float)):
            return NotImplemented
        result = function(*(int(n) if isinstance(n, Count) else n for n in (left, right)))
        if isinstance(result, int):
            return Count(result)
        if is_checking():
            raise one_rank_error("a formula with the length of a tensor")
        return result

    return applied, lambda right, left: applied(left, right)


class Count(int):
    """A length that differs from rank to rank. Whole arithmetic on it gives another."""

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __pow__, __rpow__ = _operators(operator.pow)

    def __float__(self) -> float:
        return float(self * 1.0)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)
