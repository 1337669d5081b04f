"""Calls an edge function on tracers that record what it does."""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from fusedmm._core.aliases import Array, DType
from fusedmm._core.devices import DeviceArray
from fusedmm._core.dtypes import result_dtype

from . import arithmetic, functions
from . import expression as ir
from .expression import SHARED, Kind, Node
from .indexing import Key, subscript
from .interpreter import evaluate
from .operations import Op
from .views import Shape

CONSTANT_IN_FN = "a value in fn"
_NUMBERS = (float, int, complex, np.number, np.bool_)
_REALS, _COMPLEX = (float, np.floating), (complex, np.complexfloating)
_FLOAT64, _INT64 = np.dtype(np.float64), np.dtype(np.int64)


@functools.lru_cache(maxsize=1024)
def operand_nodes(number: int, dtype: DType, shape: Shape, side: int) -> tuple[Node, Node]:
    """Return an operand's leaf, and the node that the function sees for it."""
    leaf = ir.leaf(number, dtype, shape, Kind.INTEGER if dtype.kind in "biu" else Kind.REAL, side)
    return leaf, ir.cast(leaf, Kind.BOOL) if dtype.kind == "b" else leaf


class Trace:
    """The arrays behind one call's leaves. None of their values is part of the graph."""

    def __init__(
        self, read: Callable[[Any, str], Array], tracer: "type[Tracer] | None" = None
    ) -> None:
        self.read, self._tracer = read, tracer or Tracer
        self.arrays: dict[Node, Array] = {}
        self.given: dict[Node, object] = {}
        self.remarks: dict[str, str] = {}  # that the tracers leave for each other
        self._seen: dict[Hashable, Node] = {}
        self._matrices: set[Node] = set()

    def _add(self, key: Hashable, given: object, array: Array, side: int) -> Node:
        shape = array.shape if side == SHARED else array.shape[1:]
        leaf, node = operand_nodes(len(self.arrays), array.dtype, shape, side)
        self.arrays[leaf], self.given[leaf], self._seen[key] = array, given, node
        if side == SHARED and isinstance(given, np.matrix):
            self._matrices.add(leaf)
        return node

    def operand(self, given: object, array: Array, side: int) -> Node:
        # Equal numbers may be one object by chance, and that must not change the graph.
        key = len(self.arrays) if isinstance(given, _NUMBERS) else (id(given), side)
        return self._seen.get(key) or self._add(key, given, array, side)

    def _number(self, number: Any) -> Node:
        if isinstance(number, _COMPLEX):
            raise TypeError(f"fn uses the complex number {number}; expected real ones")
        is_real = isinstance(number, _REALS) or not -(2**63) <= int(number) < 2**63
        if number == 1 or (number == 0 and not np.signbit(number)):
            is_bool = isinstance(number, bool | np.bool_)
            kind = Kind.REAL if is_real else Kind.BOOL if is_bool else Kind.INTEGER
            return ir.constant(int(number), (), kind)
        key = "number", is_real, number
        return self._seen.get(key) or self._add(
            key, None, np.array(number, _FLOAT64 if is_real else _INT64), SHARED
        )

    def node(self, value: object) -> Node:
        if isinstance(value, Tracer):
            if value._trace is not self:
                raise TypeError("fn uses a value kept from another call; compute it again")
            return value._node
        if isinstance(value, _NUMBERS):
            return self._number(value)
        return self.operand(value, self.read(value, CONSTANT_IN_FN), SHARED)

    def refuse_matrices(self, *factors: Node) -> None:
        whole = (node for node in factors if node.side == SHARED and len(node.shape) == 2)
        if not self._matrices.isdisjoint(ir.in_order(whole)):
            raise TypeError(
                "fn uses * or ** on an np.matrix, where they mean matrix products; use @, or "
                "convert it with np.asarray"
            )

    def operate(self, name: str, left: Node, right: Node) -> "Tracer":
        """Apply one of Python's operators, given by its ufunc's name, to two nodes."""
        if self._matrices and name == "multiply" and left.shape and right.shape:
            self.refuse_matrices(left, right)
        return self._tracer(self, arithmetic.ufunc(name, left, right))

    def wrap(self, node: Node) -> "Tracer":
        return self._tracer(self, node)


def _refuse(what: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise TypeError(f"fn {what}, which cannot be traced; {instead}")

    return refuse


def _method(function: Any) -> Callable[..., Any]:
    def call(self: "Tracer", *arguments: Any, **options: Any) -> Any:
        return self.__array_function__(function, (), (self, *arguments), options)

    return call


def _operators(name: str) -> tuple[Callable[..., "Tracer"], Callable[..., "Tracer"]]:
    """Return an operator and its mirror image, which take a third of NumPy's time to dispatch."""

    def call(self: "Tracer", other: object) -> "Tracer":
        return self._trace.operate(name, self._node, self._trace.node(other))

    def mirrored(self: "Tracer", other: object) -> "Tracer":
        return self._trace.operate(name, self._trace.node(other), self._node)

    return call, mirrored


class Tracer(np.lib.mixins.NDArrayOperatorsMixin):
    """One edge's value, inside an edge function."""

    __slots__ = ("_is_aliased", "_node", "_trace")

    def __init__(self, trace: Trace, node: Node) -> None:
        self._trace, self._node = trace, node
        self._is_aliased = node.op is Op.INPUT  # in NumPy, another array would share its memory

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def size(self) -> int:
        return self._node.size

    @property
    def dtype(self) -> DType:
        """The dtype that NumPy would give this value."""
        if self._node.op is Op.INPUT:
            given: DType = self._node.detail.dtype
            return given
        if self._node.kind is not Kind.REAL:
            return _INT64 if self._node.kind is Kind.INTEGER else np.dtype(bool)
        leaves = [n for n in ir.in_order([self._node]) if n.op is Op.INPUT and n.kind is Kind.REAL]
        dtypes = [leaf.detail.dtype for leaf in leaves if leaf.side != SHARED or leaf.shape]
        return result_dtype(tuple(dtypes) or (_FLOAT64,))

    def __repr__(self) -> str:
        return f"<traced {self._node.kind.name.lower()} values of shape {self.shape}>"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name, trace = ufunc.__name__, self._trace
        if method != "__call__":
            raise functions.unsupported(f"{name}.{method}")
        if name not in arithmetic.UFUNCS:
            raise functions.unsupported(name)
        exponent = inputs[-1].item() if isinstance(inputs[-1], np.generic) else inputs[-1]
        is_number = isinstance(exponent, int | float)
        if name == "power" and is_number and arithmetic.has_short_form(exponent):
            node = arithmetic.fixed_power(self._node, exponent)
        else:
            node = arithmetic.ufunc(name, *map(trace.node, inputs))
        if not options:
            return trace.wrap(node)
        if set(options) != {"out"} or options["out"][0] is not inputs[0]:
            raise TypeError(f"fn passes {' and '.join(options)} to {name}; expected no keywords")
        return update(inputs[0], trace.wrap(node))

    def __array_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any, options: Any
    ) -> Any:
        handler = functions.HANDLERS.get(function)
        if handler is None:
            raise functions.unsupported(function.__name__)
        try:
            result = handler(self._trace.node, *arguments, **options)
        except TypeError:
            _check_arguments(function, handler, arguments, options)
            raise
        if isinstance(result, Node):
            return self._view(result) if function in functions.VIEWS else self._trace.wrap(result)
        return list(map(self._view, result)) if isinstance(result, list) else result

    def _view(self, node: Node) -> "Tracer":
        view = self._trace.wrap(node)
        self._is_aliased = view._is_aliased = True
        return view

    def __getitem__(self, key: object) -> "Tracer":
        keys = key if isinstance(key, tuple) else (key,)
        return self._view(subscript(self._node, [self._key(part) for part in keys]))

    def _key(self, part: Any) -> Key:
        if part is None or part is ... or isinstance(part, slice):
            return part
        if isinstance(part, int | np.integer) and not isinstance(part, bool):
            return int(part)
        return self._trace.node(part)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("fn takes the length of a single number; expected an array")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tracer"]:
        return (self[k] for k in range(len(self)))

    def __index__(self) -> int:
        """Evaluate a shared integer. It may set a shape or a slice, since each call traces anew."""
        node = self._node
        if node.side != SHARED or node.shape or node.kind is not Kind.INTEGER:
            raise TypeError(
                "fn needs a Python integer for a traced value; to index an array by it, pass "
                "that array as an operand. Shapes and slices must be the same for every edge"
            )
        arrays = {leaf: self._trace.arrays.get(leaf) for leaf in ir.in_order([node])}
        if any(isinstance(array, DeviceArray) for array in arrays.values()):
            raise TypeError("fn takes a shape or a slice from the GPU; expected a Python integer")
        whole = {leaf: array[None] for leaf, array in arrays.items() if array is not None}
        return operator.index(evaluate(node, whole, _FLOAT64)[0])

    def reshape(self, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    def flatten(self) -> "Tracer":
        return self._trace.wrap(ir.reshape(self._node, (self.size,)))

    def astype(self, dtype: Any) -> "Tracer":
        return self._trace.wrap(functions.convert(self._node, self.dtype, np.dtype(dtype)))

    def __pow__(self, exponent: Any) -> Any:
        self._trace.refuse_matrices(self._node)
        return np.power(self, exponent)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __matmul__, __rmatmul__ = _operators("matmul")

    T = property(transpose)
    sum, mean, max, min = map(_method, (np.sum, np.mean, np.max, np.min))
    any, all, dot, copy = map(_method, (np.any, np.all, np.dot, np.copy))
    clip, ravel, squeeze, swapaxes = map(_method, (np.clip, np.ravel, np.squeeze, np.swapaxes))

    __bool__ = _refuse(
        "tests a value with if, and, or, not, or Python's max or min",
        "use np.where(condition, a, b), np.maximum, np.minimum, & and |",
    )
    __float__ = __int__ = __complex__ = __round__ = _refuse(
        "turns a value into a Python number, as float() and the math module do",
        "use NumPy's functions, such as np.exp",
    )
    __array__ = _refuse(
        "turns a value into an array, as np.array and most of SciPy do",
        "join values with np.stack or np.concatenate, and pass an array as an operand to index it",
    )
    __setitem__ = _refuse("assigns to part of an array", "use np.concatenate or np.where")

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise functions.unsupported(name)
        raise AttributeError(f"fn reads the attribute {name!r}, which NumPy's arrays do not have")


def update(target: object, result: Tracer) -> Tracer:
    """Carry out ``target += ...`` and the like, unless another array would change too."""
    if isinstance(target, Tracer) and not target.shape:  # NumPy's scalars never change
        return result
    if not isinstance(target, Tracer) or target._is_aliased or target.shape != result.shape:
        raise TypeError(
            "fn changes an operand, a view or a constant array in place, which cannot be traced; "
            "write x = x + y for x += y"
        )
    target._node = result._node
    return target


def _check_arguments(
    function: Callable[..., Any], handler: Callable[..., Any], arguments: Any, options: Any
) -> None:
    signature = inspect.signature(handler)
    try:
        signature.bind(None, *arguments, **options)
    except TypeError as error:
        names = ", ".join(list(signature.parameters)[1:])
        raise TypeError(
            f"fn calls {function.__name__} in a way that cannot be traced ({error}); "
            f"expected only the arguments {names}"
        ) from None
