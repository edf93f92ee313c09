"""Every name of Numba's that is outside its public interface. No other module uses one."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core import cgutils
from numba.core.caching import FunctionCache

NO_C_ENTRY = {"no_cfunc_wrapper": True}
"""No C code calls a kernel, and a wrapper for C would make LLVM optimise each one twice."""
NO_REFERENCE_COUNTS = {"_nrt": False}
"""For a function that allocates nothing."""
NO_PYTHON_ENTRY = {"no_cpython_wrapper": True}
"""For a function that only kernels call."""

counting_loop = cgutils.for_range
declare_function = cgutils.get_or_insert_function
stack_slot = cgutils.alloca_once


def array_data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """A pointer to an array's first element."""
    return context.make_array(kind)(context, builder, array).data


def chosen_cache() -> str:
    """The folder that the user gave Numba for its cache, if any."""
    return str(numba.config.CACHE_DIR)


class _RepairingCache(FunctionCache):  # type: ignore[misc]
    """Discards a damaged cache file, on which Numba's own cache would raise at every start."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling has many ways to fail
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Save under a lock: two processes could otherwise give one file to two signatures.

        A full disk is ignored. The next process then only has to compile the kernel again.
        """
        with suppress(OSError), FileLock(Path(self.cache_path, ".lock")):
            super().save_overload(signature, compiled)


def cache_in(folder: Path, compiled: Any, function: Callable[..., Any]) -> None:
    """Like `cache=True`, but in this folder. The cache of the user's own functions is not moved."""
    chosen, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        compiled._cache = _RepairingCache(function)
    finally:
        numba.config.CACHE_DIR = chosen
