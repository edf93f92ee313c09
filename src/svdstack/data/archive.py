"""Dataclasses of arrays in one file: a zip of JSON and plain or compressed arrays, and no pickle.

Reading builds only the classes that are declared `@stored`, so a stranger's file runs no code.
The zip's checksums catch damage, and a file may not unpack to many times its size.
"""

import dataclasses
import json
import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.atomic import atomic_path
from svdstack.data.compression import best_filter, can_compress, compress, decompress
from svdstack.data.digests import digest_of
from svdstack.data.ids import IdMap
from svdstack.data.stored import TAGS
from svdstack.errors import InputError

FORMAT = 5
_MANIFEST = "svdstack.json"
_MAX_GROWTH = 50
_LARGE = 2**14  # bytes from which an array is worth compressing
_NPY_HEADER = 256  # bytes at most

Builders = dict[str, Callable[..., object]]
"""For each tag, the function that builds an object from its stored fields."""


def write(path: Path, value: object, *, private: bool = False, compact: bool = False) -> None:
    """`compact` compresses the content, which is not worth its time for a working file."""
    with atomic_path(path, private=private) as partial:
        write_to(partial, value, compact=compact)


def write_to(target: Path | IO[bytes], value: object, *, compact: bool = False) -> None:
    with zipfile.ZipFile(target, "w") as file:
        packer = _Packer(file, compact)
        manifest = json.dumps({"format": FORMAT, "content": packer.pack(value)})
        method = zipfile.ZIP_DEFLATED if compact else zipfile.ZIP_STORED
        file.writestr(zipfile.ZipInfo(_MANIFEST), manifest, method)
        # Content that is nearly all zeros packs so well that `read` would take it for a zip bomb.
        least = (packer.unpacked_bytes + len(manifest)) // _MAX_GROWTH
        if (lacking := least - sum(member.compress_size for member in file.infolist())) > 0:
            file.writestr(zipfile.ZipInfo("padding"), bytes(lacking))


def is_archive(path: Path) -> bool:
    """Whether the file is an archive, judged by its content, or by its name if it is damaged."""
    with (
        suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile),
        zipfile.ZipFile(path) as file,
    ):
        return _MANIFEST in file.namelist()
    return path.suffix == ".svdstack"


def read(source: Path | bytes, earlier: Callable[[int], Builders] = lambda _: {}) -> Any:
    """Load an archive. Given its format number, `earlier` returns builders for outdated tags."""
    if isinstance(source, Path) and not source.is_file():
        raise InputError(f"{source}: no such file.")
    name = name_of(source)
    try:
        size = source.stat().st_size if isinstance(source, Path) else len(source)
        with zipfile.ZipFile(source if isinstance(source, Path) else BytesIO(source)) as zipped:
            file = _LimitedZip(zipped, _MAX_GROWTH * size)
            with file.open(_MANIFEST) as member:
                manifest = json.loads(member.read(file.size_of(_MANIFEST)))
            if manifest["format"] <= FORMAT:
                classes: Builders = {tag: kind for kind, tag in TAGS.items()}
                return _unpack(manifest["content"], file, classes | earlier(manifest["format"]))
    except Exception as error:  # zipfile, json and NumPy each have many ways to say this
        raise InputError(
            f"{name} is damaged, or is not the kind of svdstack file wanted here ({error})."
        ) from error
    raise InputError(
        f"{name} has format {manifest['format']}, and this svdstack reads up to {FORMAT}. "
        "Upgrade svdstack."
    )


def name_of(source: Path | bytes) -> str:
    return str(source) if isinstance(source, Path) else "The model"


class _LimitedZip:
    """A zip from which only so many bytes may be taken, however often a member is asked for."""

    def __init__(self, file: zipfile.ZipFile, n_bytes: int) -> None:
        self._file, self._left = file, n_bytes

    def size_of(self, name: str) -> int:
        return self._file.getinfo(name).file_size

    def open(self, name: str) -> IO[bytes]:
        self._take(self.size_of(name), [name])
        return self._file.open(name)

    def read_planes(self, names: list[str], n_bytes: int) -> Iterator[bytes]:
        """The members that make a compressed array of so many bytes."""
        # Noise grows a little when it is compressed, so the members may be the larger.
        self._take(max(n_bytes, sum(map(self.size_of, names)) // 2), names)
        return map(self._read, names)

    def _read(self, name: str) -> bytes:
        with self._file.open(name) as member:
            return member.read(self.size_of(name))

    def _take(self, n_bytes: int, names: list[str]) -> None:
        self._left -= n_bytes
        # zipfile unpacks the other methods with no regard to the size that a member declares.
        methods = {self._file.getinfo(name).compress_type for name in names}
        if self._left < 0 or methods - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise ValueError("it is packed more tightly than any of svdstack's files")


class _Packer:
    """Writes a value's arrays to a zip, and gives the rest as JSON that names them."""

    def __init__(self, file: zipfile.ZipFile, compact: bool) -> None:
        self._file, self._compact = file, compact
        self._written: dict[str, dict[str, Any]] = {}
        self.unpacked_bytes = 0
        """What reading the arrays back will count against `_LimitedZip`, or a little more."""

    def pack(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            # Equal arrays are stored once, so the bytes do not depend on what was shared in memory.
            array = np.ascontiguousarray(value)
            if (key := digest_of(array)) not in self._written:
                self._written[key] = self._write(array, len(self._written))
            self.unpacked_bytes += array.nbytes + _NPY_HEADER
            return self._written[key]
        if isinstance(value, IdMap):
            return {"ids": value.labels.tolist()}
        if isinstance(value, pd.Categorical):
            return {"labels": value.categories.tolist(), "codes": self.pack(value.codes)}
        if isinstance(value, pa.Array):
            return {"text": value.to_pylist()}
        if isinstance(value, csr_array):
            return {"csr": self.pack([(value.data, value.indices, value.indptr), value.shape])}
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return {"class": TAGS[type(value)], "fields": self.pack(fields)}
        if isinstance(value, dict):
            return {"dict": {name: self.pack(part) for name, part in value.items()}}
        if isinstance(value, tuple | list):
            return [self.pack(part) for part in value]
        return value.item() if isinstance(value, np.generic) else value

    def _write(self, array: NDArray[Any], number: int) -> dict[str, Any]:
        if not (self._compact and array.nbytes >= _LARGE and can_compress(array.dtype)):
            with self._file.open(zipfile.ZipInfo(f"{number}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
            return {"array": f"{number}.npy"}
        how, names = best_filter(array), []
        for n, plane in enumerate(compress(array, how)):
            names.append(f"{number}.{n}.zst")
            self._file.writestr(zipfile.ZipInfo(names[-1]), plane)
        return {"planes": names, "filter": how, "dtype": array.dtype.str, "shape": array.shape}


def _unpack(node: Any, file: _LimitedZip, classes: Builders) -> Any:
    match node:
        case {"array": name}:
            with file.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                if member.read(1):  # reading to the end is also what checks the checksum
                    raise ValueError(f"{name} is longer than its array")
            return np.ascontiguousarray(array)
        case {"planes": names, "filter": how, "dtype": kind, "shape": sides}:
            dtype, shape = np.dtype(kind), tuple(map(int, sides))
            planes = file.read_planes(names, math.prod(shape) * dtype.itemsize)
            return decompress(planes, how, dtype, shape)
        case {"ids": labels}:
            return IdMap(labels)
        case {"labels": labels, "codes": codes}:
            categories = pd.Index(labels, dtype="str")
            return pd.Categorical.from_codes(_unpack(codes, file, classes), categories)
        case {"text": strings}:
            return pa.array(strings, pa.string())
        case {"csr": parts}:
            return csr_array(*_unpack(parts, file, classes))
        case {"class": name, "fields": fields}:
            return classes[name](**_unpack(fields, file, classes))
        case {"dict": parts}:
            return {name: _unpack(part, file, classes) for name, part in parts.items()}
        case list():
            return tuple(_unpack(part, file, classes) for part in node)
    return node
