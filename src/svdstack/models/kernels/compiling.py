"""How kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])

_FOLDER = Path(__file__).parent
# Numba checks only a kernel's own file for changes, so the cache is named by the primitives' too.
_PRIMITIVES = hashlib.sha256(
    b"".join((_FOLDER / name).read_bytes() for name in ("vectors.py", "processor.py"))
).hexdigest()[:12]
# Fused multiply-adds only: NaN and infinity keep their meaning, and sums keep their order.
_OPTIONS = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and cache on disk wherever Numba can write."""
    chosen = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(Path(chosen or _FOLDER / "__pycache__") / _PRIMITIVES)
    try:
        return cast(F, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # a read-only install, and a read-only home
        return cast(F, numba.njit(**_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = chosen


def inlined(function: F) -> F:
    """A part of a kernel in the same file, compiled into its caller."""
    return cast(
        F, numba.njit(forceinline=True, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function)
    )
