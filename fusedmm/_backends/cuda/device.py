"""The seam to CuPy and PyTorch: a caller's device, stream and memory, and launching kernels."""

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusedmm._core.aliases import Array, DType
from fusedmm._core.dense import as_dense
from fusedmm._core.devices import DeviceArray, gpu_operands, library_of
from fusedmm._core.dtypes import BFLOAT16_BITS, has_kernel, is_half, name_of, native
from fusedmm._core.extras import cuda_extra, require
from fusedmm._core.tensors import is_sparse_tensor, refuse_gradient
from fusedmm._ir.tracing import CONSTANT_IN_FN

from . import tape
from .sources import UNCONTRACTED

cupy: Any = require("cupy", "an operand on a GPU", extra=cuda_extra())

_NULL = np.int64(0)
_NUMBERS: dict[str, Any] = {"int": np.int32, "int64": np.int64, "double": np.float64}


def _carrier(dtype: DType) -> DType:
    """Return the dtype that CuPy holds these values in, which is int16 for bfloat16's bits."""
    return np.dtype(np.int16) if dtype.kind == "V" else dtype


def is_real(dtype: DType) -> bool:
    return dtype.kind in "biu" or has_kernel(native(dtype))


def check_dtype(dtype: DType, name: str) -> None:
    if not is_real(dtype):
        raise TypeError(f"{name} has dtype {dtype}; expected real numbers of at most 64 bits")


def is_sparse(operand: Any) -> bool:
    """Return whether the operand is a sparse matrix of any library, on any device."""
    return hasattr(operand, "nnz") or is_sparse_tensor(operand)


def widened(bits: Any) -> Any:
    """Convert the bits of bfloat16 values to float32."""
    return (bits.astype(np.int32) << 16).view(np.float32)


def _device_number(operand: Any) -> int:
    if library_of(operand) == "torch":
        return int(operand.device.index or 0)
    return int((operand.data if hasattr(operand, "nnz") else operand).device.id)


class _TorchStream:
    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer


@functools.lru_cache(maxsize=64)
def _external_stream(number: int, pointer: int) -> Any:
    return cupy.cuda.Stream.from_external(_TorchStream(pointer))


def torchs_stream(number: int) -> Any:
    """Return PyTorch's current stream on that device, as a CuPy stream."""
    return _external_stream(number, sys.modules["torch"].cuda.current_stream(number).cuda_stream)


def _from_torchs_pool(device: Any, size: int) -> Any:
    """Give CuPy memory from PyTorch, so that one pool serves the model, its plans and scratch."""
    torch = sys.modules["torch"]
    try:
        owner = torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from error  # as CuPy's own pool would
    memory = cupy.cuda.UnownedMemory(owner.data_ptr(), size, owner, device.index or 0)
    return cupy.cuda.MemoryPointer(memory, 0)


@contextlib.contextmanager
def as_pytorch(device: Any) -> Iterator[None]:
    """Make CuPy work on PyTorch's current stream for that device, and with its memory."""
    allocator = functools.partial(_from_torchs_pool, device)
    with torchs_stream(device.index or 0), cupy.cuda.using_allocator(allocator):
        yield


class Caller:
    """The device and the library of a call's operands. Results come from that library."""

    def __init__(self, operands: Sequence[Any]) -> None:
        numbers = sorted({_device_number(operand) for operand in operands})
        if len(numbers) > 1:
            raise ValueError(f"the operands are on GPUs {numbers}; expected all on one")
        dense = [operand for operand in operands if not is_sparse(operand)]
        self.number, first = numbers[0], (dense or operands)[0]
        self.tensor_device = first.device if library_of(first) == "torch" else None
        self._libraries = set(map(library_of, operands))
        self._cupys_stream: Any = None  # while the call works on PyTorch's

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Work on the caller's device and stream, in order with the other library's stream.

        That library's operands may still be in the making on its stream, and be reused there.
        """
        with cupy.cuda.Device(self.number), contextlib.ExitStack() as exits:
            if self.tensor_device is not None:
                outer, self._cupys_stream = self._cupys_stream, cupy.cuda.get_current_stream()
                exits.callback(setattr, self, "_cupys_stream", outer)
                exits.enter_context(as_pytorch(self.tensor_device))
            self._wait_for_other()
            try:
                yield
            finally:
                if (other := self._other_stream()) is not None:
                    other.wait_event(cupy.cuda.get_current_stream().record())

    def _other_stream(self) -> Any:
        if self.tensor_device is None:
            return torchs_stream(self.number) if "torch" in self._libraries else None
        return self._cupys_stream if "cupy" in self._libraries else None

    def _wait_for_other(self) -> None:
        if (other := self._other_stream()) is not None:
            cupy.cuda.get_current_stream().wait_event(other.record())

    def view(self, given: Any) -> DeviceArray:
        """View an array or a tensor without a copy, whether or not it requires grad."""
        if library_of(given) == "cupy":
            return DeviceArray(
                given.view(np.int16) if given.dtype.kind == "V" else given, given.dtype, given
            )
        torch, tensor = sys.modules["torch"], given.detach().resolve_neg()
        if not tensor.data_ptr():  # autograd's zeros, as in the gradient of sgn, have no memory
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        if tensor.dtype == torch.bfloat16:
            return DeviceArray(cupy.from_dlpack(tensor.view(torch.int16)), BFLOAT16_BITS, given)
        return DeviceArray(cupy.from_dlpack(tensor), None, given)

    def dense(self, given: Any, name: str) -> Any:
        """Return a constant operand in the form that the checks shared with the CPU expect."""
        refuse_gradient(given, name)
        return self.any_dense(given, name)

    def any_dense(self, given: Any, name: str) -> Any:
        if is_sparse(given):
            raise TypeError(f"{name} is sparse; expected a dense array. For a product, use spgemm")
        if not gpu_operands([given]):
            array = as_dense(given, name)
            if array.ndim and name != CONSTANT_IN_FN:
                raise ValueError(
                    f"{name} is on the CPU; expected it on GPU {self.number}, like others"
                )
            return array
        if _device_number(given) != self.number:
            raise ValueError(
                f"{name} is on GPU {_device_number(given)}; expected GPU {self.number}"
            )
        if (library := library_of(given)) not in self._libraries:  # one that fn has captured
            self._libraries.add(library)
            self._wait_for_other()
        found = self.view(given)
        check_dtype(found.dtype, name)
        return found

    def empty(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        if self.tensor_device is None:
            array = cupy.empty(shape, _carrier(dtype))
            made = DeviceArray(array, dtype, array.view(dtype) if dtype.kind == "V" else array)
        else:
            torch = sys.modules["torch"]
            kind = getattr(torch, name_of(dtype))
            made = self.view(torch.empty(shape, dtype=kind, device=self.tensor_device))
        if tape.current.tape is not None:
            tape.current.tape.made.append(made)
        return made

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        result = self.empty(shape, dtype)
        tape.perform(_clear, result.array)
        return result


def _clear(array: Any) -> None:
    array.fill(0)


def uploaded(array: Array) -> DeviceArray:
    plain = np.ascontiguousarray(
        array, array.dtype.newbyteorder("=") if not is_half(array.dtype) else None
    )
    return DeviceArray(cupy.asarray(plain.view(_carrier(plain.dtype))), plain.dtype)


def wait() -> None:
    """Finish what is queued, so that another stream may use it."""
    cupy.cuda.get_current_stream().synchronize()


def in_rows(given: DeviceArray, is_shared: bool = False, pack: int = 1) -> DeviceArray:
    """Return the array, or a copy, with contiguous rows aligned for loads of `pack` elements."""
    array = given.array
    is_plain = array.flags.c_contiguous or (not is_shared and array[:1].flags.c_contiguous)
    alignment = min(pack * given.dtype.itemsize, 16)
    stride = 0 if is_shared or array.flags.c_contiguous else array.strides[0]
    if is_plain and (array.data.ptr | stride) % alignment == 0:
        return given
    return DeviceArray(array.copy(), given.dtype)


def with_stride(name: str, given: DeviceArray) -> dict[str, Any]:
    return {name: given.array, f"{name}_stride": given.array.strides[0] if given.ndim else 0}


def _pointer(array: Any) -> Any:
    return _NULL if array is None else array


@functools.lru_cache(maxsize=1024)
def _kernel(source: str, name: str, device: int) -> tuple[Any, dict[str, Callable[[Any], Any]]]:
    """Compile a kernel, and return it with a converter for each parameter.

    CuPy itself converts no arguments.
    """
    (declared, *_) = re.findall(rf"__global__ void (?:\w+\(.*?\) )?{name}\(([^)]*)\)", source)
    parameters = {
        parameter: _pointer if "*" in c_type else _NUMBERS[c_type.strip()]
        for c_type, parameter in re.findall(r"([^,]*?)(\w+)(?:,|$)", declared)
    }
    return cupy.RawModule(code=source, options=options_for(source)).get_function(name), parameters


@functools.lru_cache(maxsize=1024)
def _resident_threads(source: str, name: str, threads: int, device: int) -> int:
    function = _kernel(source, name, device)[0].kernel.ptr
    blocks = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function, threads, 0)
    multiprocessors = cupy.cuda.runtime.getDeviceProperties(device)["multiProcessorCount"]
    return int(blocks * threads * multiprocessors)


def resident_threads(source: str, name: str, threads: int) -> int:
    """Return how many threads of this kernel the current device holds at once."""
    return _resident_threads(source, name, threads, cupy.cuda.runtime.getDevice())


def options_for(source: str) -> tuple[str, ...]:
    return "--std=c++17", *["--fmad=false"] * (UNCONTRACTED in source)


def launch(source: str, name: str, grid: tuple[int, ...], threads: int, /, **given: Any) -> None:
    """Pass each argument by its name in the source, and run on the current device and stream.

    CuPy compiles with NVRTC, and caches the result on disk.
    """
    kernel, parameters = _kernel(source, name, cupy.cuda.runtime.getDevice())
    assert given.keys() == parameters.keys()
    arguments = {key: convert(given[key]) for key, convert in parameters.items()}
    kernel(grid, (threads,), tuple(arguments.values()))
    if tape.current.tape is not None:
        again = functools.partial(kernel, grid, (threads,))
        tape.current.tape.steps.append(tape.Step(again, arguments, True))
