"""Follows which tensors have a row for each of a rank's vertices or edges, through a model's call.

Work along such an axis would see only one rank, so it is refused. So is any use of the vertices'
local numbers other than as places. PyG's own code may do more, as its tests on ranks show it right.
"""

import enum
import math
import sys
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fusedmm.torch import _compat

from . import _draws
from ._axes import MIXED, axis_after, axis_of_count, by_length, dims_of
from ._counts import Count, is_checking, one_rank_error
from ._sources import SAME_IDS

_PASSING_ON = {"__torch_function__", "call_watched"}  # other modes' frames, above this one's


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ARITHMETIC = _names("add sub mul div truediv true_divide pow rsub addcmul")
_SCATTERS = _names("scatter scatter_add scatter_reduce index_add index_reduce index_put bincount")
_GATHERS = _names("getitem index_select embedding gather take")
_SLICING = _names("getitem setitem narrow split")  # as PyG takes runs of sorted types
_FACTORIES = _names("zeros ones empty full rand randn arange eye")
_RANDOM = _names("bernoulli normal uniform multinomial")
_ESCAPING = _names("item tolist numpy equal __array__ __float__ __int__ __bool__ __index__")
# A user's code may do these to the local numbers of vertices, and must not do the others.
_PLACING = (
    SAME_IDS
    | _SCATTERS
    | _GATHERS
    | _names("setitem index_fill index_copy unbind sort argsort eq ne t T")
)
_COMPUTING = _ARITHMETIC | _names("float double half one_hot remainder mod floordiv lt gt le ge")


class Caller(enum.Enum):
    """Whose code has made a call."""

    OURS = enum.auto()
    AGGREGATION = enum.auto()  # one of PyG's, which works on each target's edges apart
    PYG = enum.auto()
    USER = enum.auto()


class Mark(NamedTuple):
    axis: int  # that the ranks share out
    holds_ids: bool = False  # whether its values are local numbers of vertices


def _caller(is_in_step: bool) -> Caller:
    frame: Any = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package == "torch_geometric" or module.endswith(("_propagate", "_edge_updater")):
            aggregates = is_in_step and (".aggr." in module or "dense_batch" in module)
            return Caller.AGGREGATION if aggregates else Caller.PYG
        if package != "torch" and frame.f_code.co_name not in _PASSING_ON:
            return Caller.OURS if package == "fusedmm" else Caller.USER
        frame = frame.f_back
    return Caller.OURS


def _plain_name(function: Any) -> str:
    """Return a function's name, without the marks of an operator, a getter or a change in place."""
    name: str = getattr(function, "__name__", "")
    name = getattr(function.__self__, "__name__", name) if name == "__get__" else name
    if name.startswith(("__r", "__i")) and name[3:-2] in {*_ARITHMETIC, "matmul"}:
        return name[3:-2]
    return name if name in _ESCAPING else name.strip("_")


def _flattened(given: Any) -> list[Any]:
    if isinstance(given, list | tuple):
        return [leaf for each in given for leaf in _flattened(each)]
    return [given]


class Tracking(TorchFunctionMode):
    """Watches every call of a PyTorch function within a fused model's call."""

    def __init__(self, vertex_count: int, edge_count: int, shared_seed: int) -> None:
        super().__init__()
        self.is_in_step = False
        self.scalar_count = self.scalar_digest = 0  # of the numbers in the user's formulas
        self.may_use_length = False  # by chance on one rank, or else on all
        self._vertex_count, self._shared_seed = vertex_count, shared_seed
        self._lengths = {vertex_count, edge_count} - {0, 1}
        self._taken_lengths: set[int] = set()  # that ``len`` has turned into plain integers
        self._derived: set[float] = set()  # what Python's math makes of a length, past any Count
        self._marks: Any = WeakIdKeyDictionary()

    def mark(self, tensor: Tensor, mark: Mark) -> None:
        """Note the axis of a tensor that the ranks share out."""
        if hasattr(tensor, "recorder"):  # a weak reference would keep it from becoming real
            vars(tensor)["rank_mark"] = mark
        else:
            self._marks[tensor] = mark

    def mark_of(self, given: Any) -> Mark | None:
        if not isinstance(given, Tensor):
            return None
        if hasattr(given, "recorder"):  # a deferred tensor, which may stand for a marked one
            return vars(given).get("rank_mark") or self.mark_of(vars(given)["term"].value)
        mark: Mark | None = self._marks.get(given)
        if mark is None and self._has_own_rows(given) and not isinstance(given, torch.nn.Parameter):
            mark = Mark(0)  # it was kept from before the call, or made where no mode sees
        return mark if mark and 0 <= mark.axis < given.ndim else None

    def _has_own_rows(self, tensor: Tensor) -> bool:
        return tensor.ndim > 1 and tensor.shape[0] in self._lengths

    def _note_whole(self, result: Any) -> Any:
        """Return a call's result, which all ranks have whole, whatever its length."""
        for part in _flattened(result):
            if type(part) is Tensor and part not in self._marks and self._has_own_rows(part):
                self._marks[part] = Mark(MIXED)
        return result

    def _with_taken_lengths(self, sizes: Sequence[Any]) -> tuple[Any, ...]:
        """Return the sizes of a new tensor, with a `Count` again for one that ``len`` gave."""
        first = sizes[0]
        if isinstance(first, list | tuple) and first:
            return (self._with_taken_lengths(first), *sizes[1:])
        is_length = type(first) is int and first in self._taken_lengths
        return (Count(first) if is_length else first, *sizes[1:])

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if torch.compiler.is_compiling():
            return function(*arguments, **options)
        name = _plain_name(function)
        if self._taken_lengths and name in _FACTORIES and arguments:
            arguments = self._with_taken_lengths(arguments)
        given = _flattened((arguments, list(options.values())))
        marked = [(each, mark) for each in given if (mark := self.mark_of(each))]
        has_count = any(isinstance(_bound_of(each), Count) for each in given)
        is_random = name in _RANDOM or "dropout" in name or name.startswith(("rand", "kaiming"))
        if not (marked or has_count or is_random or name in _ARITHMETIC):
            return self._note_whole(function(*arguments, **options))
        caller = _caller(self.is_in_step)
        if is_random and not (marked or has_count) and caller is not Caller.OURS:
            return self._note_whole(self._drawn_alike(function, arguments, options))
        is_checked = is_checking() and caller is not Caller.OURS
        if is_checked:
            self._check_arguments(name, arguments, given, marked, caller)
        result = function(*arguments, **options)
        if name in ("shape", "size", "len", "numel") and marked:
            if caller is Caller.USER:
                self._note_length(marked[0][0].shape[marked[0][1].axis], name == "len")
            return _with_counts(name, arguments, options, marked[0][1].axis, result)
        for part in _flattened(arguments[0] if name == "setitem" else result):
            if isinstance(part, Tensor):
                mark = self._mark_after(function, name, arguments, options, marked, part, caller)
                if mark is not None and mark.axis != MIXED:
                    self.mark(part, mark)
                elif mark is not None and is_checked and _must_not_mix(name, marked, caller):
                    raise one_rank_error(name)
        return self._note_whole(result)

    def _note_length(self, length: int, is_plain: bool) -> None:
        """Remember a length that the user's code has read, since ranks may have it alike."""
        if length > 1:
            logarithms = math.log(length), math.log(length + 1), math.log2(length)
            derived = (*logarithms, *(1 / n for n in logarithms), 1 / length)
            # A round number is more likely a constant of the formula.
            self._derived.update(n for n in derived if n != round(n, 9))
            if is_plain:
                self._taken_lengths.add(length)

    def _drawn_alike(self, function: Any, arguments: Any, options: Any) -> Any:
        """Make a draw that belongs to no vertex or edge, such as a weight's, alike on all ranks."""
        is_repeated = _compat.is_in_function() or _compat.saving_hooks() or _compat.is_in_backward()
        if is_repeated:  # a checkpoint repeats the draw outside this mode
            return function(*arguments, **options)
        self._shared_seed += 1
        with _draws.seeded(self._shared_seed):
            return function(*arguments, **options)

    def _check_arguments(
        self, name: str, arguments: Any, given: list[Any], marked: list[Any], caller: Caller
    ) -> None:
        ids = [tensor for tensor, mark in marked if mark.holds_ids]
        others = [each for each in given if isinstance(each, Tensor) and not _is_among(each, ids)]
        is_by_place = ids or any(isinstance(_bound_of(n), Count) for n in given)
        if name in _GATHERS and is_by_place and others and not self._is_own_table(name, others[0]):
            raise ValueError(
                "a table is indexed by the local numbers of vertices, which cannot be followed "
                "across ranks; expected table(G.vertices) to be passed in like the features"
            )
        if caller is not Caller.USER:
            return
        is_template = name.startswith("new") or name.endswith(("_like", "_as"))
        if ids and not (is_template or name in _PLACING) and (others or name in _COMPUTING):
            raise one_rank_error(f"{name} on the local numbers of vertices")
        if name in _ESCAPING and marked:
            raise one_rank_error(name)
        if name in _ARITHMETIC or name in ("tensor", "as_tensor"):
            for number in (each for each in given if isinstance(each, int | float)):
                if isinstance(number, Count):
                    raise one_rank_error("a formula with the length of a tensor")
                is_taken = type(number) is int and number in self._taken_lengths
                self.may_use_length |= is_taken or number in self._derived
                self.scalar_count += 1
                self.scalar_digest = zlib.crc32(repr(number).encode(), self.scalar_digest)

    def _is_own_table(self, name: str, table: Tensor) -> bool:
        """Return whether a gather's table has a row for each of this rank's vertices."""
        is_as_long = name != "embedding" and self._vertex_count in table.shape
        return is_as_long or self.mark_of(table) is not None

    def _mark_after(
        self,
        function: Any,
        name: str,
        arguments: Any,
        options: Any,
        marked: list[Any],
        result: Tensor,
        caller: Caller,
    ) -> Mark | None:
        """Return the mark of one of a call's results, or None if all ranks have it whole."""
        if name in _FACTORIES or name.startswith("new"):
            sizes = arguments[1:] if name.startswith("new") else arguments
            axis = axis_of_count(
                sizes[:1] if name.endswith("full") else sizes or [options.get("size")]
            )
            if axis is not None and name == "arange":
                return Mark(0, True)
            return None if axis is None else Mark(MIXED if name == "eye" else axis)
        if name in ("nonzero", "argwhere") or (name == "where" and len(arguments) == 1):
            return Mark(0, True) if marked else None
        if name in ("type_as", "to"):
            marked = [pair for pair in marked if pair[0] is arguments[0]]
        if not marked:
            axis = axis_of_count(arguments[1:]) if name in ("expand", "repeat", "view") else None
            return None if axis is None else Mark(axis)
        holds_ids = any(mark.holds_ids for _, mark in marked)
        if name in _SCATTERS:
            return self._mark_of_scatter(function, name, arguments, options, holds_ids, result)
        if name in ("setitem", "copy", "index_fill", "index_copy") and self.mark_of(arguments[0]):
            return self.mark_of(arguments[0])
        if (name in _GATHERS and not self.mark_of(arguments[0])) or name == "embedding":
            return Mark(by_length(marked[0][0], marked[0][1].axis, result))
        if name in _GATHERS or name.endswith("_like"):
            marked = marked[:1]
        elif name.endswith("_as"):
            marked, holds_ids = marked[-1:], marked[0][1].holds_ids
        axes = {
            axis_after(function, name, arguments, options, tensor, mark.axis, result)
            for tensor, mark in marked
        }
        holds_ids = holds_ids if name.endswith("_as") else any(m.holds_ids for _, m in marked)
        holds_ids &= result.dtype in (torch.int64, torch.int32) and not name.endswith("_like")
        if name in ("sort", "argsort") and holds_ids:  # each target's edges stay together
            return Mark(marked[0][1].axis, True)
        return Mark(axes.pop() if len(axes) == 1 else MIXED, holds_ids)

    def _mark_of_scatter(
        self, function: Any, name: str, arguments: Any, options: Any, by_ids: bool, result: Tensor
    ) -> Mark:
        """Return a scatter's mark. One along the shared axis is whole only if it is by vertices."""
        axis = (dims_of(function, name, arguments, options) or [0])[0] % max(result.ndim, 1)
        given = _flattened((arguments[name != "bincount" :], list(options.values())))
        axes = {mark.axis for each in given if (mark := self.mark_of(each))}
        if name.startswith("scatter") and axes - {axis}:
            return Mark(max(axes - {axis}))
        if not axes:
            return self.mark_of(arguments[0]) or Mark(MIXED)
        return Mark(axis if by_ids else MIXED)


def _bound_of(argument: object) -> object:
    return argument.stop if isinstance(argument, slice) else argument


def _is_among(tensor: Any, tensors: list[Tensor]) -> bool:
    return any(tensor is each for each in tensors)


def _must_not_mix(name: str, marked: list[Any], caller: Caller) -> bool:
    """Return whether this caller is refused a call that combines vertices or edges."""
    if caller is Caller.USER:
        return name != "is_all_true"  # by which torch.distributions checks its arguments
    if caller is Caller.AGGREGATION or name in _SLICING or any(m.holds_ids for _, m in marked):
        return False
    # With integers, PyG checks the range of indices and counts the edges of each type.
    return any(tensor.is_floating_point() for tensor, _ in marked)


def _with_counts(name: str, arguments: Any, options: Any, axis: int, result: Any) -> Any:
    """Return a tensor's shape or size, with a `Count` for the length of that axis."""
    if isinstance(result, torch.Size):
        return torch.Size([Count(n) if k == axis else n for k, n in enumerate(result)])
    dim = arguments[1] if len(arguments) > 1 else options.get("dim", axis if name == "numel" else 0)
    return Count(result) if dim % arguments[0].ndim == axis else result
