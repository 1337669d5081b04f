"""Devices, streams and events. Work is done at once, so they only keep track of the current one."""

import collections
import contextlib
import time

_devices, _streams = [0], []
launches = []  # each one's kernel, device and stream
waits = []  # who waited, and for which stream
downloads = []  # each one's count of elements
allocators = []  # those that stand in for CuPy's pool, with the current one last

UnownedMemory = collections.namedtuple("UnownedMemory", "ptr size owner device_id")
MemoryPointer = collections.namedtuple("MemoryPointer", "mem offset")


@contextlib.contextmanager
def using_allocator(allocator):
    allocators.append(allocator)
    try:
        yield
    finally:
        allocators.pop()


def current_device():
    return _devices[-1]


def current_stream():
    return _streams[-1] if _streams else Stream()


class Device:
    def __init__(self, number):
        self.id = number

    def use(self):
        _devices[-1] = self.id

    def __enter__(self):
        _devices.append(self.id)

    def __exit__(self, *error):
        _devices.pop()


class Stream:
    def __init__(self):
        self.ptr = 0

    @classmethod
    def from_external(cls, other):
        stream = cls()
        version, stream.ptr = other.__cuda_stream__()
        assert version == 0
        return stream

    def __enter__(self):
        _streams.append(self)
        return self

    def __exit__(self, *error):
        _streams.pop()

    def synchronize(self):
        waits.append(("host", self.ptr))

    def record(self):
        return self.ptr

    def wait_event(self, stream):
        waits.append((self.ptr, stream))


class Event:
    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        pass


def elapsed_milliseconds(start, end):
    return 1e3 * (end.time - start.time)
