"""Compiles a kernel's unchanged source as C++, and launches it with its arguments checked."""

import atexit
import ctypes
import functools
import os
import re
import shlex
import shutil
import subprocess
import tempfile
import types
from pathlib import Path

import numpy as np

from . import arrays, runtime

_HERE = Path(__file__).parent
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(([^)]*)\)")
_NUMBERS = {"int": np.int32, "int64": np.int64, "double": np.float64}
_FLAGS = "-std=c++17 -shared -fPIC -w -fno-strict-aliasing -fsanitize=alignment"
contracts = False  # as NVRTC does, unless told not to; it is slower to compile


@functools.cache
def _folder():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    return folder


def library(source, *flags):
    handle, path = tempfile.mkstemp(".so", dir=_folder())
    os.close(handle)
    command = [*shlex.split(os.environ.get("CXX", "c++")), *_FLAGS.split(), *flags]
    command += ["-fno-sanitize-recover=alignment", "-xc++", "-", "-o", path]
    compiled = subprocess.run(command, input=source, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr
    return path


@functools.cache
def _threads():
    path = library((_HERE / "threads.cpp").read_text(encoding="utf-8"), "-O2", f"-I{_HERE}")
    loaded = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)  # keeps the GIL: there is one set of threads
    loaded.run_grid.restype = ctypes.c_char_p
    return loaded


def _type_of(parameter):
    return re.sub(r"\bconst\b|__restrict__|\w+$|\s", "", parameter.strip())


def _packed(c_type, given, real):
    """The bytes that CuPy would pass. It converts nothing, so the sizes must match already."""
    if not c_type.endswith("*"):
        assert type(given) is _NUMBERS[c_type], (c_type, given)
        return np.array(given)
    if type(given) is np.uint64 or (type(given) is np.int64 and given == 0):  # an address
        return np.array(given)
    assert type(given) is arrays.ndarray, (c_type, given)
    assert given.device.id == runtime.current_device(), "an array on another device"
    if c_type != "char*":
        assert given.dtype == (_NUMBERS | {"real": real})[c_type[:-1]], (c_type, given.dtype)
        assert given.flags.c_contiguous
    return np.array(given.data.ptr, np.uint64)


class Module:
    def __init__(self, code, options):
        self.real = np.float32 if "typedef float real;" in code else np.float64
        self.parameters = {
            name: [_type_of(each) for each in listed.split(",") if each]
            for name, listed in _KERNEL.findall(code)
        }
        entries = ""
        for name, c_types in self.parameters.items():
            arguments = ", ".join(f"*({c_type} *)a[{k}]" for k, c_type in enumerate(c_types))
            entries += f'extern "C" void enter_{name}(void **a) {{ {name}({arguments}); }}\n'
        self.library = _compiled(
            f'#include "cuda.h"\n{code}\n{entries}', contracts and "--fmad=false" not in options
        )

    def get_function(self, name):
        def launch(grid, block, given):
            assert min(grid) > 0, "an empty grid"
            assert grid[1:] < (2**16,), "a grid too tall"
            pairs = zip(self.parameters[name], given, strict=True)
            packed = [_packed(c_type, each, self.real) for c_type, each in pairs]
            pointers = (ctypes.c_void_p * len(packed))(*(each.ctypes.data for each in packed))
            runtime.launches.append((name, runtime.current_device(), runtime.current_stream().ptr))
            entry, poison = getattr(self.library, f"enter_{name}"), self.library.poison_shared
            fault = _threads().run_grid(entry, poison, pointers, *(*grid, 1)[:2], *block)
            assert fault is None, fault.decode()

        launch.kernel = types.SimpleNamespace(ptr=id(launch))
        return launch


def resident_blocks(function, threads, shared_bytes):
    assert type(function) is int
    return 1024 // threads


@functools.cache
def _compiled(source, is_contracted):
    _threads()
    flags = ("-O2", "-march=native", "-ffp-contract=fast") if is_contracted else ("-O0",)
    return ctypes.CDLL(library(source, *flags, f"-I{_HERE}"))
