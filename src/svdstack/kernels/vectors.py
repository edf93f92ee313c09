"""A row of factors as one value, so that a kernel reads like its formula.

A `Vector` is an LLVM vector of float32 as wide as the padded row. LLVM cuts it into whatever
registers the processor has: AVX-512, AVX2 or NEON. In a kernel, vectors and numbers combine
with `+`, `-` and `*`. The width is part of the type, so a kernel compiles once for each width.
"""

import operator
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from svdstack.arrays import Floats
from svdstack.kernels.numba_internals import array_data, declare_function, stack_slot

LANES = 16
"""Floats in a 64-byte cache line. Rows are padded to whole lines and start on one."""

STRIP = 16 if binding.get_host_cpu_features().get("avx512f") else 4
"""How many lines a running sum can have and still stay in registers. It changes no result."""

Width = tuple[int, ...]
"""A row's width as a type that Numba can see: a tuple with one entry for each line."""

LINE, TILE = (0,), (0,) * STRIP

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


def padded(n_columns: int) -> int:
    """Round a width up to whole cache lines, and a large one further, so few widths compile."""
    step = LANES if n_columns <= 128 else 4 * LANES
    return max(LANES, -(-n_columns // step) * step)


def width_of(rows: Floats) -> Width:
    return (0,) * int(rows.shape[-1] // LANES)


def aligned_zeros(*shape: int) -> Floats:
    """A float32 array of zeros that starts on a cache line."""
    size = int(np.prod(shape))
    buffer = np.zeros(size + LANES, np.float32)
    start = -buffer.ctypes.data // 4 % LANES
    return buffer[start : start + size].reshape(shape)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, size: int) -> None:
        self.size = size
        super().__init__(f"Vector{size}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.size))


def primitive(typer: Callable[..., Any]) -> Callable[..., Any]:
    """A function for kernels only: `typer` gives its signature and the code that emits it."""
    return cast(Callable[..., Any], intrinsic(typer))


def _pick(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(lanes))


def splat(builder: Any, number: Any, size: int) -> Any:
    """A vector with this number in every lane."""
    one = builder.insert_element(ir.VectorType(_FLOAT, 1)(ir.Undefined), number, _INT(0))
    return _pick(builder, one, one, [0] * size)


def _address(context: Any, builder: Any, kinds: Any, values: Any, size: int) -> Any:
    """A pointer to `size` floats of the array `values[0]`, from the index `values[1]` on."""
    is_local = isinstance(kinds[0], types.CPointer)
    first = values[0] if is_local else array_data(context, builder, kinds[0], values[0])
    index = context.cast(builder, values[1], kinds[1], types.intp)
    offset = builder.mul(index, index.type(size))
    return builder.bitcast(builder.gep(first, [offset]), ir.VectorType(_FLOAT, size).as_pointer())


def _define_arithmetic(symbol: Any, instruction: str) -> None:
    def result(left: Any, right: Any) -> Any:
        vectors = {kind for kind in (left, right) if isinstance(kind, Vector)}
        return vectors.pop() if len(vectors) == 1 else None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = signature.return_type.size
        operands = [
            value
            if isinstance(kind, Vector)
            else splat(builder, context.cast(builder, value, kind, types.float32), size)
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return getattr(builder, instruction)(*operands, flags=["contract"])

    type_callable(symbol)(lambda context: result)
    for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(symbol, *kinds)(emit)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")


@primitive
def zeros(typing: Any, width: Any) -> Any:
    """A vector of zeros."""
    vector = Vector(len(width) * LANES)
    return vector(width), lambda context, *_: context.get_value_type(vector)(None)


@primitive
def load(typing: Any, rows: Any, row: Any, width: Any) -> Any:
    """One row of a contiguous float32 array whose rows have this width."""
    vector = Vector(len(width) * LANES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature.args, values, vector.size)
        return builder.load(address, align=4)

    return vector(rows, row, width), emit


@primitive
def four(typing: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Four numbers as a short vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = ir.VectorType(_FLOAT, 4)(ir.Undefined)
        for lane, value in enumerate(values):
            vector = builder.insert_element(vector, value, _INT(lane))
        return vector

    return Vector(4)(*[types.float32] * 4), emit


@primitive
def load_four(typing: Any, rows: Any, row: Any) -> Any:
    """One row of an array with four columns."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature.args, values, 4), align=4)

    return Vector(4)(rows, row), emit


@primitive
def store(typing: Any, rows: Any, row: Any, vector: Any) -> Any:
    """Write a vector over one row."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature.args, values, vector.size)
        builder.store(values[2], address, align=4)

    return types.none(rows, row, vector), emit


def _line_address(context: Any, builder: Any, kinds: Any, values: Any) -> Any:
    """A pointer to one line of one row. `values` start with (rows, row, width, line)."""
    row = _address(context, builder, kinds, values, len(kinds[2]) * LANES)
    first = builder.bitcast(row, ir.VectorType(_FLOAT, LANES).as_pointer())
    return builder.gep(first, [values[3]])


@primitive
def load_line(typing: Any, rows: Any, row: Any, width: Any, line: Any) -> Any:
    """One line of a row. Several whole rows do not fit in the registers; a line of each does."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_line_address(context, builder, signature.args, values), align=4)

    return Vector(LANES)(rows, row, width, line), emit


@primitive
def store_line(typing: Any, rows: Any, row: Any, width: Any, line: Any, vector: Any) -> Any:
    """Write a one-line vector over one line of a row."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[4], _line_address(context, builder, signature.args, values), align=4)

    return types.none(rows, row, width, line, vector), emit


@primitive
def local_row(typing: Any, width: Any) -> Any:
    """An array of one row that only this function sees. LLVM keeps in registers what fits there."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lines = stack_slot(builder, ir.VectorType(_FLOAT, LANES), size=len(width))
        return builder.bitcast(lines, _FLOAT.as_pointer())

    return types.CPointer(types.float32)(width), emit


@primitive
def keep_order(typing: Any) -> Any:
    """Keep LLVM from moving loads and stores across this point. It emits no instruction.

    LLVM would otherwise start on more lines at once than AVX2 has registers for.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.fence("seq_cst", "singlethread")

    return types.none(), emit


def _lane_sum(builder: Any, line: Any) -> Any:
    for half in (8, 4, 2, 1):
        low, high = (_pick(builder, line, line, list(range(s, s + half))) for s in (0, half))
        line = builder.fadd(low, high)
    return builder.extract_element(line, _INT(0))


@primitive
def lane_sum(typing: Any, line: Any) -> Any:
    """The sum of a one-line vector's numbers, always in the same order."""
    return types.float32(line), lambda _, builder, __, values: _lane_sum(builder, values[0])


@primitive
def prefetch(typing: Any, rows: Any, row: Any, width: Any) -> Any:
    """Start bringing a row into the first-level cache."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature.args, values, len(width) * LANES)
        start = builder.bitcast(address, ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [start.type, _INT, _INT, _INT])
        hint = declare_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(len(width)):
            builder.call(hint, [builder.gep(start, [_INT(64 * line)]), _INT(0), _INT(3), _INT(1)])

    return types.none(rows, row, width), emit


@primitive
def dot(typing: Any, left: Any, right: Any) -> Any:
    """The inner product, summed line by line and then across lanes, always in the same order."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = None
        for start in range(0, left.size, LANES):
            a, b = (_pick(builder, v, v, list(range(start, start + LANES))) for v in values)
            product = builder.fmul(a, b, flags=["contract"])
            total = product if total is None else builder.fadd(total, product, flags=["contract"])
        return _lane_sum(builder, total)

    return types.float32(left, right), emit


@primitive
def outer(typing: Any, numbers: Any, strip: Any, vector: Any) -> Any:
    """`STRIP` lines: each float in one strip of `numbers`, times a one-line vector."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature.args, values, STRIP)
        first = builder.bitcast(address, _FLOAT.as_pointer())
        loads = (builder.load(builder.gep(first, [_INT(n)])) for n in range(STRIP))
        parts = [splat(builder, number, LANES) for number in loads]
        while len(parts) > 1:
            both = list(range(2 * parts[0].type.count))
            parts = [
                _pick(builder, a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)
            ]
        repeated = _pick(builder, values[2], values[2], list(range(LANES)) * STRIP)
        return builder.fmul(parts[0], repeated, flags=["contract"])

    return Vector(STRIP * LANES)(numbers, strip, vector), emit
