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
"""Nothing calls a kernel from C, and a way in from there would have it optimised twice."""
NO_REFERENCE_COUNTS = {"_nrt": False, "no_cpython_wrapper": True}
"""Options for a function that only kernels call, and that allocates nothing."""

counting_loop = cgutils.for_range
declare_function = cgutils.get_or_insert_function
stack_slot = cgutils.alloca_once


def array_data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    """A pointer to an array's first element."""
    return context.make_array(kind)(context, builder, array).data


def chosen_cache() -> str:
    """The folder that the user gave Numba for its cache, if any."""
    return str(numba.config.CACHE_DIR)


class _MendingCache(FunctionCache):  # type: ignore[misc]
    """Numba's own raises at every start once a crash has damaged one of its files."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling has many ways to fail
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        """Two processes that saved at once could give one file's name to two signatures.

        The kernel is compiled by now, so a full disk costs only the next process's time.
        """
        with suppress(OSError), FileLock(Path(self.cache_path, ".lock")):
            super().save_overload(signature, compiled)


def cache_in(folder: Path, compiled: Any, function: Callable[..., Any]) -> None:
    """As `cache=True`, but in this folder, and leaving the user's own functions where they are."""
    chosen, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        compiled._cache = _MendingCache(function)
    finally:
        numba.config.CACHE_DIR = chosen
