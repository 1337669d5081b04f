"""An attribute that is computed on first use, without a lock that a fork could inherit held."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

Value = TypeVar("Value")


class cached_property(Generic[Value]):
    """Like `functools.cached_property`, which before Python 3.12 locks all instances of a class.

    Threads that ask at once may each compute the value, and all get the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute = compute
        self.__doc__ = compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> "cached_property[Value]": ...

    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Value: ...

    def __get__(self, instance: object, owner: type | None = None) -> object:
        if instance is None:
            return self
        return vars(instance).setdefault(self.name, self.compute(instance))
