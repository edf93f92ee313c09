"""How kernels are compiled and cached."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

from svdstack.kernels.numba_internals import (
    NO_C_ENTRY,
    NO_PYTHON_ENTRY,
    NO_REFERENCE_COUNTS,
    cache_in,
    chosen_cache,
)

F = TypeVar("F", bound=Callable[..., Any])

_FOLDER = Path(__file__).parent
_USER_CACHE = os.path.expanduser("~/.cache/svdstack")  # noqa: PTH111 (Path raises with no home)
_HOME = _FOLDER / "__pycache__" if os.access(_FOLDER, os.W_OK) else _USER_CACHE
# Numba notices changes only in a kernel's own file, so the cache is named by all of this folder.
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_FOLDER.glob("*.py"))))).hexdigest()
# Fused multiply-adds only: NaN and infinity keep their meaning, and sums keep their order.
_OPTIONS = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy", **NO_C_ENTRY}
DAYS_KEPT = 30


@cache
def _cache_folder() -> Path:
    folder = Path(chosen_cache() or _HOME) / _SOURCES[:12]
    remove_unused_caches(folder)
    return folder


def remove_unused_caches(current: Path) -> None:
    """Delete other versions' caches once long unused. Several installations may share a folder."""
    with suppress(OSError):
        os.utime(current)
    with suppress(OSError):
        for folder in current.parent.glob("[0-9a-f]" * len(current.name)):
            unused = time.time() - folder.stat().st_mtime > DAYS_KEPT * 86_400
            if unused and all(part.match(f"{_FOLDER.name}_*") for part in folder.iterdir()):
                shutil.rmtree(folder, ignore_errors=True)


def kernel(function: F, **options: bool) -> F:
    """Compile on first use, release the GIL, and cache on disk wherever Numba can write."""
    compiled = numba.njit(**_OPTIONS, **options)(function)
    with suppress(RuntimeError):  # a read-only install, and a read-only home
        cache_in(_cache_folder(), compiled, function)
    return cast(F, compiled)


def in_place_kernel(function: F) -> F:
    """A kernel that neither makes nor returns an array, and so compiles faster.

    Each of NumPy's ways to make an array adds about a tenth of a second to the first call.
    """
    return kernel(function, **NO_REFERENCE_COUNTS)


def inlined(function: F) -> F:
    """A part of a kernel, compiled into its caller."""
    options = _OPTIONS | NO_REFERENCE_COUNTS | NO_PYTHON_ENTRY
    return cast(F, numba.njit(forceinline=True, **options)(function))
