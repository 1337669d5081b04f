"""How a call is cut up to fit the caches."""

import dataclasses

from .dense import as_count


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """Sizes of tiles and blocks, for a plan or a call. 0 is off, and None leaves it to fusedmm.

    A schedule can change a result only by rounding, and is ignored where it does not apply.

    Parameters
    ----------
    feature_tile : int, optional
        Walk the graph once for each this many features, so that the neighbours' features that are
        in use fit the cache. It applies where each part of the result needs only its own part of
        the features.
    column_block : int, optional
        Walk the graph in blocks of this many columns, widened if there would be over 64. It applies
        to float32 and float64, and under "max" and "min" only if each row's columns are sorted.

    Examples
    --------
    >>> import fusedmm as fm
    >>> fm.Schedule(feature_tile=32)
    Schedule(feature_tile=32, column_block=None)
    """

    feature_tile: int | None = None
    column_block: int | None = None

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if size is not None:
                vars(self)[name] = as_count(size, name, 0)


def as_schedule(schedule: object, otherwise: Schedule | None = None) -> Schedule | None:
    """Check a schedule argument, and return it, or `otherwise` if it is None."""
    if schedule is not None and not isinstance(schedule, Schedule):
        raise TypeError(f"schedule is {schedule!r}; expected None or a fusedmm.Schedule")
    return otherwise if schedule is None else schedule
