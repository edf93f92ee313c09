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
# The limit, the use, and the part of the use that is only cached files: versions 2 and 1.
_UNIFIED = ("memory.max", "memory.current", ("inactive_file", "active_file"))
_LEGACY = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def available_memory() -> int:
    """In bytes: the least that the machine, a container and `ulimit -v` leave."""
    rooms = [psutil.virtual_memory().available, *_room_in_cgroups()]
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            rooms.append(limit - process.memory_info().vms)
    return max(0, min(rooms))


def check_room(name: str, needed: float, available: int | None = None) -> None:
    """Refuse to read what would not fit."""
    available = available_memory() if available is None else available
    if needed > available:
        raise InputError(
            f"{name} needs about {needed / 1e9:,.1f} GB of memory to read, and "
            f"{available / 1e9:,.1f} GB is free. Use a part of it, or a larger machine."
        )


@contextmanager
def refusing_what_does_not_fit(name: str) -> Iterator[None]:
    """For when an estimate was too low. Trying again would not help, so it is bad input."""
    try:
        yield
    except MemoryError:
        raise InputError(
            f"The memory ran out while reading {name}. Use a part of it, or a larger machine."
        ) from None


def return_freed_memory() -> None:
    """glibc holds on to freed arrays of middling size, where the next step's may not fit."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _room_in_cgroups() -> Iterator[int]:
    """A limit may be set on the process's own group, or on any above it."""
    try:
        memberships = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in memberships:
        if controllers and "memory" not in controllers.split(","):
            continue
        root = _CGROUPS / "memory" if controllers else _CGROUPS
        limit, use, cached = _LEGACY if controllers else _UNIFIED
        own = Path(path.lstrip("/"))
        for group in (root / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # No such group here, or its limit is "max".
                room = int((group / limit).read_text()) - int((group / use).read_text())
                stats = map(str.split, (group / "memory.stat").read_text().splitlines())
                yield room + sum(int(size) for name, size in stats if name in cached)
