"""Compiles the kernels that calls would launch with NVIDIA's compiler, which needs no GPU."""

import contextlib
import ctypes
import functools
import importlib.metadata
import types
from unittest import mock

import gpu_support

from fusedmm._backends.cuda import device as seam

_PACKAGE = "nvidia-cuda-nvrtc-cu12"


def is_installed():
    return any(importlib.metadata.distributions(name=_PACKAGE))


@functools.cache
def _library():
    files = importlib.metadata.files(_PACKAGE)
    return ctypes.CDLL(next(file for file in files if file.name == "libnvrtc.so.12").locate())


def _fetched(program, what):
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{what}")(program, content)
    return content.raw


def compiled(source, architecture):
    """Return the log and the machine code, under the options that CuPy passes."""
    library, program = _library(), ctypes.c_void_p()
    options = f"-arch={architecture} -ftz=true --ptxas-options=-v --no-cache"
    listed = " ".join([options, *seam.options_for(source)]).encode().split()
    assert not library.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), None, 0, None, None
    )
    status = library.nvrtcCompileProgram(
        program, len(listed), (ctypes.c_char_p * len(listed))(*listed)
    )
    log, machine_code = _fetched(program, "ProgramLog").decode(), _fetched(program, "CUBIN")
    library.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log
    return log, machine_code


@contextlib.contextmanager
def launched_sources():
    """Collect the sources that calls would launch, and launch none."""
    found = set()

    def module(code, options):
        found.add(code)
        kernel = mock.Mock(kernel=types.SimpleNamespace(ptr=0))
        return types.SimpleNamespace(get_function=lambda name: kernel)

    with (
        mock.patch.object(gpu_support.cupy, "RawModule", module),
        mock.patch.object(seam, "_kernel", seam._kernel.__wrapped__),
    ):
        yield found
