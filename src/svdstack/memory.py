"""How much memory this process can still get, and returning what it no longer needs."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from svdstack.errors import InputError

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# For each version of cgroups: the files with the limit and the usage, and the entries of
# memory.stat that count cached files, which can be evicted.
_CGROUP_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_CGROUP_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def available_memory() -> int:
    """The free bytes under the tightest limit: the machine's, a cgroup's or `ulimit -v`."""
    rooms = [psutil.virtual_memory().available, *_room_in_cgroups()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            rooms.append(limit - process.memory_info().vms)
    return max(0, min(rooms))


def check_room(name: str, needed: float, available: int | None = None) -> None:
    """Refuse to read a file that needs more bytes than are free."""
    available = available_memory() if available is None else available
    if needed > available:
        raise InputError(
            f"{name} needs about {needed / 1e9:,.1f} GB of memory to read, and "
            f"{available / 1e9:,.1f} GB is free. Use a part of it, or a larger machine."
        )


@contextmanager
def refusing_what_does_not_fit(name: str) -> Iterator[None]:
    """Report a MemoryError while reading as bad input, since trying again would not help."""
    try:
        yield
    except MemoryError:
        raise InputError(
            f"The memory ran out while reading {name}. Use a part of it, or a larger machine."
        ) from None


def return_freed_memory() -> None:
    """Make glibc return freed memory to the system. It keeps that of medium-sized arrays."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _room_in_cgroups() -> Iterator[int]:
    """The bytes left under the limit of the process's cgroup, and of each cgroup above it."""
    try:
        memberships = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        root = _CGROUPS / "memory" if controllers else _CGROUPS
        limit, use, cached = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for group in (root / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # No such group here, or its limit is "max".
                room = int((group / limit).read_text()) - int((group / use).read_text())
                stats = map(str.split, (group / "memory.stat").read_text().splitlines())
                yield room + sum(int(size) for name, size in stats if name in cached)
