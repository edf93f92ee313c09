"""Dataclasses of arrays in one file: a zip of JSON and .npy members, and no pickle.

Reading builds only the classes that are declared `@stored`, so a stranger's file runs no code.
The zip's checksums catch damage, and a file may not unpack to many times its size.
"""

import dataclasses
import json
import zipfile
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.sparse import csr_array

from svdstack.atomic import atomic_path
from svdstack.data.digests import digest_of
from svdstack.data.ids import IdMap
from svdstack.data.stored import TAGS
from svdstack.errors import InputError

FORMAT = 5
_MANIFEST = "svdstack.json"
_MAX_GROWTH = 50  # We do not compress, but a user may have, and equal arrays are stored once.

Builders = dict[str, Callable[..., object]]
"""For each tag, the function that builds an object from its stored fields."""


def write(path: Path, value: object, *, private: bool = False) -> None:
    with atomic_path(path, private=private) as partial:
        write_to(partial, value)


def write_to(target: Path | IO[bytes], value: object) -> None:
    with zipfile.ZipFile(target, "w") as file:
        manifest = json.dumps({"format": FORMAT, "content": _pack(value, file, {})})
        file.writestr(zipfile.ZipInfo(_MANIFEST), manifest)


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
            file = _Rationed(zipped, _MAX_GROWTH * size)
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


class _Rationed:
    """A zip from which only so many bytes may be taken, however often a member is asked for."""

    def __init__(self, file: zipfile.ZipFile, n_bytes: int) -> None:
        self._file, self._left = file, n_bytes

    def size_of(self, name: str) -> int:
        return self._file.getinfo(name).file_size

    def open(self, name: str) -> IO[bytes]:
        self._left -= self.size_of(name)
        # zipfile unpacks the other methods with no regard to the size that a member declares.
        plain = self._file.getinfo(name).compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if self._left < 0 or not plain:
            raise ValueError("it is packed more tightly than any of svdstack's files")
        return self._file.open(name)


def _pack(value: Any, file: zipfile.ZipFile, written: dict[str, str]) -> Any:
    if isinstance(value, np.ndarray):
        # Equal arrays are stored once, so the bytes do not depend on what was shared in memory.
        array = np.ascontiguousarray(value)
        key = digest_of(array)
        if key not in written:
            written[key] = f"{len(written)}.npy"
            with file.open(zipfile.ZipInfo(written[key]), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
        return {"array": written[key]}
    if isinstance(value, IdMap):
        return {"ids": value.labels.tolist()}
    if isinstance(value, pd.Categorical):
        return {"labels": value.categories.tolist(), "codes": _pack(value.codes, file, written)}
    if isinstance(value, pa.Array):
        return {"text": value.to_pylist()}
    if isinstance(value, csr_array):
        return {
            "csr": _pack([(value.data, value.indices, value.indptr), value.shape], file, written)
        }
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"class": TAGS[type(value)], "fields": _pack(fields, file, written)}
    if isinstance(value, dict):
        return {"dict": {name: _pack(part, file, written) for name, part in value.items()}}
    if isinstance(value, tuple | list):
        return [_pack(part, file, written) for part in value]
    return value.item() if isinstance(value, np.generic) else value


def _unpack(node: Any, file: _Rationed, classes: Builders) -> Any:
    match node:
        case {"array": name}:
            with file.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                if member.read(1):  # reading to the end is also what checks the checksum
                    raise ValueError(f"{name} is longer than its array")
            return np.ascontiguousarray(array)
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
