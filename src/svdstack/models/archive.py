"""Dataclasses of arrays in one file: a zip of JSON and .npy members, and no pickle.

Reading builds only the classes named in `_CLASSES`, so a stranger's file runs no code. The zip's
checksums catch damage.
"""

import dataclasses
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from svdstack.atomic import atomic_path
from svdstack.errors import InputError
from svdstack.features.ids import IdMap
from svdstack.features.ratings import Pairs, Ratings
from svdstack.features.times import Drift, TimeEffects, Windows
from svdstack.models.factors import Factors, Link, OrderedLink, Table
from svdstack.models.neighbourhood import Neighbourhood
from svdstack.models.stacker import Stacker

FORMAT = 1
_MANIFEST = "svdstack.json"
# These names and the classes' field names are the file format.
_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        Pairs,
        Ratings,
        Drift,
        Windows,
        TimeEffects,
        Factors,
        Link,
        OrderedLink,
        Table,
        Neighbourhood,
        Stacker,
    )
}


def write(path: Path, value: Any) -> None:
    with atomic_path(path) as partial, zipfile.ZipFile(partial, "w") as file:
        manifest = json.dumps({"format": FORMAT, "content": _pack(value, file, {})})
        file.writestr(zipfile.ZipInfo(_MANIFEST), manifest)


def read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    try:
        with zipfile.ZipFile(path) as file:
            manifest = json.loads(file.read(_MANIFEST))
            if manifest["format"] <= FORMAT:
                return _unpack(manifest["content"], file)
    except Exception as error:  # zipfile, json and NumPy each have many ways to say this
        raise InputError(
            f"{path} is damaged, or is not a svdstack model file ({error})."
        ) from error
    raise InputError(
        f"{path} has format {manifest['format']}, and this svdstack reads up to {FORMAT}. "
        "Upgrade svdstack."
    )


def _pack(value: Any, file: zipfile.ZipFile, written: dict[int, str]) -> Any:
    if isinstance(value, np.ndarray):
        if id(value) not in written:
            written[id(value)] = f"{len(written)}.npy"
            with file.open(zipfile.ZipInfo(written[id(value)]), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.ascontiguousarray(value), allow_pickle=False)
        return {"array": written[id(value)]}
    if isinstance(value, IdMap):
        return {"ids": value.labels.tolist()}
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"class": type(value).__name__, "fields": _pack(fields, file, written)}
    if isinstance(value, dict):
        return {"dict": {name: _pack(part, file, written) for name, part in value.items()}}
    if isinstance(value, tuple | list):
        return [_pack(part, file, written) for part in value]
    return value.item() if isinstance(value, np.generic) else value


def _unpack(node: Any, file: zipfile.ZipFile) -> Any:
    match node:
        case {"array": name}:
            with file.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                if member.read(1):  # reading to the end is also what checks the checksum
                    raise ValueError(f"{name} is longer than its array")
            return np.ascontiguousarray(array)
        case {"ids": labels}:
            return IdMap(labels)
        case {"class": name, "fields": fields}:
            return _CLASSES[name](**_unpack(fields, file))
        case {"dict": parts}:
            return {name: _unpack(part, file) for name, part in parts.items()}
        case list():
            return tuple(_unpack(part, file) for part in node)
    return node
