"""Tensors whose values are not computed until something needs them."""

import contextlib
import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from fusedmm._ir.expression import Node
from fusedmm.torch import _compat
from fusedmm.torch._tracers import first_among

from .tally import Need

_PROPERTIES = "shape ndim dtype device layout requires_grad is_cpu is_cuda is_sparse is_nested"
_METHODS = "size dim ndimension numel nelement is_floating_point is_complex element_size __len__"
_SCALARS = {bool, int, float, str, type(None)}
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
    torch.is_complex,
    torch.numel,
    # Autograd clears these when it gives a tensor a new history.
    _compat.set_backward_hooks,
}


class Scatter(NamedTuple):
    """A scatter node that has not been run, and the number of rows of its result."""

    node: Node
    rows: int


_term_of = operator.attrgetter("term")


def _narrowing() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


@dataclasses.dataclass(eq=False, slots=True)
class Term:
    """A value, with the call that the layer's code would have computed it by.

    One that has a row for each edge has a node. Any other has a role: it is the "graph", or the
    "zeros" that a scatter starts from, or the "top" or the "total" of a softmax, whose
    `scatter` has not been run.
    """

    node: Node | None
    dtype: torch.dtype
    function: Any = None
    arguments: Any = ()  # with terms in place of deferred tensors
    options: Any = None
    part: int | None = None  # of a function's several results
    has_gradient: bool = True  # whether gradients were on at the call
    narrowing: torch.dtype | None = None  # that of autocast, if it was on
    value: Tensor | None = None
    is_free: bool = False  # a given tensor, or a view of one
    is_gathered: bool = False
    is_view: bool = False  # so it may share its first argument's memory, and must be replayed
    axis: int = 0  # of the edges, which only element-wise steps allow to be other than the first
    role: Literal["", "graph", "zeros", "top", "total"] = ""
    scatter: Scatter | None = None

    @classmethod
    def of(
        cls,
        node: Node | None,
        dtype: torch.dtype,
        function: Any,
        arguments: Any = (),
        options: Any = None,
    ) -> "Term":
        arguments = mapped(_term_of, Deferred, arguments)
        options = options and mapped(_term_of, Deferred, options)
        modes = torch.is_grad_enabled(), _narrowing()
        return cls(node, dtype, function, arguments, options, None, *modes)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Restore the modes of autograd and autocast that the call was made in."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_gradient))
            if self.narrowing != _narrowing():
                stack.enter_context(torch.autocast("cpu", self.narrowing, bool(self.narrowing)))
            yield

    @property
    def is_stored(self) -> bool:
        """Whether its value has been paid for, so that it is better read than computed again."""
        return self.value is not None and not (self.is_free or self.is_gathered)


class Recorder(Protocol):
    device: torch.device

    def call(self, function: Any, arguments: Any, options: Any) -> Any: ...
    def stored(self, term: Term, need: Need) -> Tensor: ...
    def watch(self, tensor: Tensor) -> None: ...
    def stop_deferring(self, need: Need) -> None: ...
    def dispatch(self, function: Any, arguments: Any, options: Any) -> Any: ...


class Deferred(Tensor):
    """A tensor with a shape and a dtype, but no memory. Its recorder gets every call on it."""

    term: Term
    recorder: Recorder
    aliases: "list[weakref.ref[Deferred]]"  # would share its memory, if it had any
    formula: Any = None  # by which its own grad_fn would compute it
    histories: tuple[object, object] = None, None  # that grad_fn, and its value's at the time

    @staticmethod
    def __new__(cls: Any, recorder: Recorder, term: Term, shape: Any) -> "Deferred":
        self: Deferred = _compat.make_wrapper(cls, shape, dtype=term.dtype, device=recorder.device)
        vars(self).update(
            term=term, recorder=recorder, aliases=[weakref.ref(self)], _shape=torch.Size(shape)
        )
        return self

    def __init__(self, *given: Any) -> None:
        pass

    # These are asked for so often that PyTorch's dispatch would show.
    shape = property(lambda self: self._shape if self.term.value is None else self.term.value.shape)
    ndim = property(lambda self: len(self.shape))
    dtype = property(lambda self: self.term.dtype)
    requires_grad = property(
        lambda self: (
            self.formula is not None if self.term.value is None else self.term.value.requires_grad
        ),
        lambda self, is_on: self.requires_grad_(is_on),
    )

    def own_history(self) -> object:
        """Return the ``grad_fn`` that autograd sees, as against that of the tensor's value."""
        with _compat.no_subclass_function():
            return self.grad_fn

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function in _METADATA:
            with _compat.no_subclass_function():
                return function(*arguments, **options)
        return _record(function, arguments, options)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        known = first_among((*arguments, *(options or {}).values()), cls)
        return known.recorder.dispatch(function, arguments, options or {})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _record(function: Any, arguments: Any, options: Any) -> Any:
    known = first_among((*arguments, *options.values()), Deferred)
    return known.recorder.call(function, arguments, options)


def mapped(function: Callable[[Any], Any], kind: Any, given: Any) -> Any:
    """Apply `function` to whatever is of that kind, in lists, tuples and dicts too."""
    container = type(given)
    if container is tuple or container is list:
        parts = [x if type(x) in _SCALARS else mapped(function, kind, x) for x in given]
        return parts if container is list else tuple(parts)
    if container is dict:
        return {key: mapped(function, kind, each) for key, each in given.items()} if given else {}
    return function(given) if isinstance(given, kind) else given
