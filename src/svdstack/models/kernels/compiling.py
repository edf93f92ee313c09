"""How kernels are compiled and cached."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

_FOLDER = Path(__file__).parent
_USER_CACHE = os.path.expanduser("~/.cache/svdstack")  # noqa: PTH111 (Path raises with no home)
_HOME = _FOLDER / "__pycache__" if os.access(_FOLDER, os.W_OK) else _USER_CACHE
# Numba notices changes only in a kernel's own file, so the cache is named by all of this folder.
_SOURCES = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(_FOLDER.glob("*.py"))))).hexdigest()
# Fused multiply-adds only: NaN and infinity keep their meaning, and sums keep their order.
_OPTIONS = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and cache on disk wherever Numba can write."""
    chosen = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(Path(chosen or _HOME) / _SOURCES[:12])
    try:
        return cast(F, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # a read-only install, and a read-only home
        return cast(F, numba.njit(**_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = chosen


def inlined(function: F) -> F:
    """A part of a kernel, compiled into its caller."""
    return cast(
        F, numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function)
    )
