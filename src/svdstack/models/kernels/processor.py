"""What kernels ask of the processor besides arithmetic: meeting other threads, no denormals."""

import os
import platform
from typing import Any

from llvmlite import ir
from numba import types

from svdstack.models.kernels.numba_internals import (
    array_data,
    counting_loop,
    declare_function,
    stack_slot,
)
from svdstack.models.kernels.vectors import primitive

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_SPINS_BEFORE_YIELDING = 4000
_FLUSH_TO_ZERO = 0x8040


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(declare_function(builder.module, kind, name), arguments)


@primitive
def meet(typing: Any, arrivals: Any, n_threads: Any) -> Any:
    """Wait until every thread has come here. `arrivals[0]` counts all arrivals so far.

    Threads meet every few microseconds, so they spin, and give up the core only after a while.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        counter = array_data(context, builder, arrivals, values[0])
        count = values[1]
        with builder.if_then(builder.icmp_signed(">", count, _LONG(1))):
            before = builder.atomic_rmw("add", counter, _LONG(1), "acq_rel")
            goal = builder.mul(builder.add(builder.udiv(before, count), _LONG(1)), count)
            with counting_loop(builder, _LONG(2**62)) as spin:
                seen = builder.load_atomic(counter, "acquire", 8)
                with builder.if_then(builder.icmp_signed(">=", seen, goal)):
                    spin.do_break()
                with builder.if_then(
                    builder.icmp_signed(">", spin.index, _LONG(_SPINS_BEFORE_YIELDING))
                ):
                    _call(builder, "SwitchToThread" if os.name == "nt" else "sched_yield", _INT)

    return types.none(arrivals, types.int64), emit


def _swap_float_mode(builder: Any, change: Any) -> Any:
    """Only x86 slows down on denormals, so elsewhere this does nothing."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return _INT(0)
    slot = stack_slot(builder, _INT)
    address = builder.bitcast(slot, ir.IntType(8).as_pointer())
    _call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), address)
    before = builder.load(slot)
    builder.store(change(before), slot)
    _call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), address)
    return before


@primitive
def flush_denormals(typing: Any) -> Any:
    """Treat denormals as zero on this thread. Returns the mode for `restore_float_mode`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _swap_float_mode(builder, lambda mode: builder.or_(mode, _INT(_FLUSH_TO_ZERO)))

    return types.int32(), emit


@primitive
def restore_float_mode(typing: Any, mode: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _swap_float_mode(builder, lambda _: values[0])

    return types.none(types.int32), emit
