"""Arrays that, like CuPy's, never mix with NumPy's. New memory is poisoned with NaN and -1."""

import operator
import types

import numpy as np
import scipy.sparse

from . import runtime


def _unwrapped(given):
    if isinstance(given, (tuple, list)):
        return type(given)(map(_unwrapped, given))
    if isinstance(given, ndarray):
        assert given.device.id == runtime.current_device(), "an array on another device"
        return given.memory
    assert not (isinstance(given, np.ndarray) and given.ndim), "a NumPy array on the device"
    return given


def _on_device(function):
    def call(*args, **kwargs):
        result = function(*_unwrapped(args), **kwargs)
        return ndarray(result) if isinstance(result, (np.ndarray, np.generic)) else result

    return call


def _method(name):
    return _on_device(lambda memory, *args, **kwargs: getattr(memory, name)(*args, **kwargs))


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = None

    def __init__(self, memory):
        self.memory, self.device = np.asarray(memory), runtime.Device(runtime.current_device())
        self.data = types.SimpleNamespace(ptr=self.memory.ctypes.data)
        for name in ("shape", "ndim", "size", "dtype", "itemsize", "strides", "flags"):
            setattr(self, name, getattr(self.memory, name))

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __dlpack__(self, **options):
        return self.memory.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.memory.__dlpack_device__()

    def get(self):
        runtime.downloads.append(self.size)
        return self.memory.copy()

    @property
    def T(self):
        return ndarray(self.memory.T)

    __len__, __int__, __bool__, __float__, __abs__ = map(_on_device, (len, int, bool, float, abs))
    __rtruediv__ = _on_device(lambda divisor, dividend: dividend / divisor)


for _name in ("all", "astype", "copy", "fill", "max", "min", "reshape", "sum", "view"):
    setattr(ndarray, _name, _method(_name))
_ARITHMETIC = "add iadd sub mul truediv floordiv lshift neg invert and or"
for _name in f"{_ARITHMETIC} eq gt ge le getitem setitem".split():
    setattr(ndarray, f"__{_name}__", _on_device(getattr(operator, f"__{_name}__")))


def _empty(shape, dtype):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8).fill(255)
    return array


def _argsort(array, kind):
    assert kind == "stable"  # CuPy has no other
    return np.argsort(array, kind=kind)


_AS_IN_NUMPY = (
    *("arange", "ascontiguousarray", "bincount", "concatenate", "cumsum", "flatnonzero", "full"),
    "minimum",
    *("may_share_memory", "searchsorted", "shares_memory", "stack", "zeros"),
)
FUNCTIONS = {name: _on_device(getattr(np, name)) for name in _AS_IN_NUMPY} | {
    "ndarray": ndarray,
    "asarray": lambda array: ndarray(np.array(array)),
    "from_dlpack": lambda tensor: ndarray(tensor.numpy()),  # writable under any PyTorch
    "empty": _on_device(_empty),
    "argsort": _on_device(_argsort),
}


class _Sparse:
    __module__ = "cupyx.scipy.sparse"

    def __init__(self, arrays, shape):
        self.shape, self.data, self.nnz = shape, arrays[0], arrays[0].size
        assert all(type(array) is ndarray for array in (self.data, *self._take(*arrays[1:])))
        assert self.data.dtype in (bool, np.float32, np.float64, np.complex64, np.complex128)

    def _take(self, indices, indptr):
        self.indices, self.indptr = indices, indptr
        return indices, indptr

    def get(self):
        arrays = self.data.get(), self.indices.get(), self.indptr.get()
        return getattr(scipy.sparse, f"{self.format}_matrix")(arrays, self.shape)


class csr_matrix(_Sparse):
    format = "csr"

    def sort_indices(self):
        assert self.get().has_sorted_indices  # only products are asked

    def __matmul__(self, other):
        product = (self.get() @ other.get()).sorted_indices()
        parts = map(ndarray, (product.data, product.indices, product.indptr))
        return csr_matrix(tuple(parts), product.shape)


class csc_matrix(_Sparse):
    format = "csc"


class coo_matrix(_Sparse):
    format = "coo"

    def _take(self, places):
        self.row, self.col = places
        return places

    def get(self):
        return scipy.sparse.coo_matrix(
            (self.data.get(), (self.row.get(), self.col.get())), self.shape
        )


SPARSE_CLASSES = {
    f"{kind.format}_{family}": type(f"{kind.format}_{family}", (kind,), {})
    for kind in (csr_matrix, csc_matrix, coo_matrix)
    for family in ("matrix", "array")
}
