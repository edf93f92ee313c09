"""Lossless compression of arrays: byte shuffling, and then Zstandard.

Numbers that lie side by side share their high bytes far more often than their low ones. So an
array is split into planes, one for each byte of a number, which are compressed apart. Small
integers then cost what a narrow type would. A sorted array is first turned into differences.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Filter = Literal["none", "shuffle", "delta"]
"""What is done before compressing. `delta` shuffles too."""

_CODEC, _LEVEL = "zstd", 3
_SAMPLE = 2**16  # numbers on which the filters are tried


def can_compress(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def best_filter(array: NDArray[Any]) -> Filter:
    """The filter under which a stretch from the array's middle is smallest."""
    sample = array.reshape(-1)[max(0, (array.size - _SAMPLE) // 2) :][:_SAMPLE]
    filters: tuple[Filter, ...] = get_args(Filter)
    return min(filters, key=lambda one: sum(map(len, compress(sample, one))))


def compress(array: NDArray[Any], how: Filter) -> Iterator[bytes]:
    """The planes of a contiguous array, one at a time."""
    bits = array.reshape(-1).view(f"u{array.itemsize}")
    if how == "delta":  # Differences wrap around, and so do the sums that undo them.
        bits = np.diff(bits, prepend=bits.dtype.type(0))
    codec = pa.Codec(_CODEC, _LEVEL)
    for plane in _planes(bits, how):
        yield codec.compress(np.ascontiguousarray(plane).data, asbytes=True)


def decompress(
    planes: Iterable[bytes], how: Filter, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[Any]:
    """The array that `compress` was given. No plane may unpack to more than its share of it."""
    if how not in get_args(Filter) or not can_compress(dtype):
        raise ValueError("an array is packed in an unknown way")
    array, codec = np.empty(shape, dtype), pa.Codec(_CODEC)
    bits = array.reshape(-1).view(f"u{array.itemsize}")
    for plane, packed in zip(_planes(bits, how), planes, strict=True):
        plane[:] = np.frombuffer(codec.decompress(packed, len(plane)), np.uint8)
    if how == "delta":
        np.cumsum(bits, dtype=bits.dtype, out=bits)
    return array


def _planes(bits: NDArray[Any], how: Filter) -> NDArray[np.uint8]:
    return bits.view(np.uint8).reshape(-1, 1 if how == "none" else bits.itemsize).T
