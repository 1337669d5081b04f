"""Stands in for CuPy and a GPU, so that the real kernels and launch code run on the host.

It offers only what the back end uses, and is stricter than a GPU: see arrays.py and threads.cpp.
"""

import sys
import types

from . import arrays, cusparse, kernels, runtime


def _module(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(members)
    return module


def install():
    cuda = types.SimpleNamespace(
        Device=runtime.Device,
        Stream=runtime.Stream,
        Event=runtime.Event,
        UnownedMemory=runtime.UnownedMemory,
        MemoryPointer=runtime.MemoryPointer,
        using_allocator=runtime.using_allocator,
        get_current_stream=runtime.current_stream,
        get_elapsed_time=runtime.elapsed_milliseconds,
        driver=types.SimpleNamespace(
            occupancyMaxActiveBlocksPerMultiprocessor=kernels.resident_blocks
        ),
        device=types.SimpleNamespace(get_cusparse_handle=lambda: 1),
        runtime=types.SimpleNamespace(
            getDevice=runtime.current_device,
            getDeviceProperties=lambda _: {"name": b"The host", "multiProcessorCount": 1},
            memGetInfo=lambda: (2**32, 2**32),
        ),
    )
    _module("cupy", cuda=cuda, RawModule=kernels.Module, **arrays.FUNCTIONS)
    _module("cupyx.scipy.sparse", **arrays.SPARSE_CLASSES)
    # As in CuPy, cuSPARSE is safe to reach only as an attribute.
    _module("cupy_backends.cuda.libs", cusparse=types.SimpleNamespace(**cusparse.MEMBERS))
    _module("cuda.pathfinder", load_nvidia_dynamic_lib=cusparse.loaded_library)
    return sys.modules["cupy"]
