"""All that differs by operating system: CPU time, caches, memory, forks, files and libraries.

The compiled code's share is _kernels/runtime/system.h.
"""

import ctypes
import functools
import math
import os
import platform
import re
import shlex
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

if sys.platform != "win32":
    import resource

IS_LINUX, IS_WINDOWS = sys.platform == "linux", sys.platform == "win32"
LIBRARY_SUFFIX = ".dll" if IS_WINDOWS else ".so"
# A library that needs no other of the compiler's can be loaded from anywhere. MinGW's GCC does not
# align the stack for the spills of AVX.
LIBRARY_FLAGS = (
    ("-shared", "-static-libgcc", "-Wa,-muse-unaligned-vector-move")
    if IS_WINDOWS
    else ("-shared", "-fPIC")
)
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat


def _read(path: Path) -> str:
    """Return the text of a file in /proc or /sys, or an empty string if there is no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _groups(process: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of each cgroup that can limit this controller, ancestors included."""
    groups = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(group)
        elif controller in controllers.split(","):
            groups["cgroup"] = PurePosixPath(group)
    for line in _read(process / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            root, mount_point = mount.split(" ")[3:5]
            # A container may see only its own group, mounted as the root.
            below = groups[kind].relative_to(root if groups[kind].is_relative_to(root) else "/")
            for folder in (below, *below.parents):
                yield Path(mount_point, folder)


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """Return the cores' worth of time that cgroups allow, rounded up, or None for no limit."""
    quotas = []
    for group in _groups(process, "cpu"):
        limit = _read(group / "cpu.max").split() or [
            _read(group / "cpu.cfs_quota_us").strip(),
            _read(group / "cpu.cfs_period_us").strip(),
        ]
        if len(limit) == 2 and all(part.isdecimal() for part in limit):
            quotas.append(math.ceil(int(limit[0]) / int(limit[1])))
    return min(quotas, default=None)


def memory_bytes(process: Path = Path("/proc/self")) -> int:
    """Return the memory that the machine, its cgroups and `ulimit` leave to this process."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its length
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    limits = [
        _read(group / name).strip()
        for group in _groups(process, "memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    page = os.sysconf("SC_PAGE_SIZE")
    machine = os.sysconf("SC_PHYS_PAGES") * page
    for kind, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):  # of statm, in pages
        if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            pages = _read(process / "statm").split()
            used = int(pages[field]) * page if pages else 0
            machine = min(machine, max(allowed - used, 0))
    return min([machine, *(int(limit) for limit in limits if limit.isdecimal())])


def cache_bytes(cpu: Path = Path("/sys/devices/system/cpu/cpu0")) -> dict[int, int]:
    """Return the size of each level's data cache, or nothing where the system does not say."""
    if sys.platform == "win32":
        records, size = ctypes.create_string_buffer(2**16), ctypes.c_uint32(2**16)
        ctypes.windll.kernel32.GetLogicalProcessorInformation(records, ctypes.byref(size))
        entries = struct.iter_unpack("8xI4xB3xII4x", records.raw)
        # Relation 2 is a cache, and type 1 one of instructions.
        return {
            level: size for relation, level, size, kind in entries if relation == 2 and kind != 1
        }
    return {
        int(_read(cache / "level")): 1024 * int(size.removesuffix("K"))
        for cache in cpu.glob("cache/index*")
        if (size := _read(cache / "size").strip()) and "Instruction" not in _read(cache / "type")
    }


@functools.cache
def cpu_name() -> str:
    first = _read(Path("/proc/cpuinfo")).partition("\n\n")[0]
    fields = re.findall(r"^(?:model name|cpu family|model|CPU part)\s*: (.*)", first, re.MULTILINE)
    return " ".join([platform.machine(), *(fields if IS_LINUX else [platform.processor()])])


def environment_without_secrets() -> dict[str, str]:
    """Return the environment for a child process, without keys, tokens and passwords."""
    secret = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL|^OPENAI_", re.IGNORECASE)
    return {name: value for name, value in os.environ.items() if not secret.search(name)}


def split_command(command: str) -> list[str]:
    """Split a command line into its arguments.

    On Windows a backslash is part of a path, and escapes nothing.
    """
    return shlex.split(command.replace("\\", "\\\\") if IS_WINDOWS else command)


def others_can_write(folder: Path) -> bool:
    """Return whether another user can write to the folder.

    Windows has no permission bits: a folder there inherits the access rules of the user's profile.
    """
    if sys.platform == "win32":
        return False
    status = folder.stat()
    return status.st_uid != os.geteuid() or bool(status.st_mode & 0o022)


def at_fork(**handlers: Callable[[], object]) -> None:
    """Register handlers for a fork, on systems that can fork."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


def _forked_with_openmp_loaded() -> bool:
    """Return whether this process was forked, before this import, with OpenMP loaded."""
    fields = _read(Path("/proc/self/stat")).rpartition(")")[2].split()
    forked = bool(fields) and bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    return forked and "libgomp" in _read(Path("/proc/self/maps"))


def _note_fork() -> None:
    global is_forked_child
    is_forked_child = True


# libgomp hangs in a child that starts a team after its parent has, whichever library started it.
is_forked_child = _forked_with_openmp_loaded()
at_fork(after_in_child=_note_fork)
