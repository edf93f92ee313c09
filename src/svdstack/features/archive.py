"""Saving a competition as one file of arrays and JSON, which loads without running any code."""

import json
import zipfile
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

from svdstack.atomic import atomic_path
from svdstack.errors import InputError
from svdstack.features.files.submission import Scale, Template
from svdstack.features.ids import IdMap
from svdstack.features.ratings import Pairs, Ratings, SideFeatures

FORMAT = 1
T = TypeVar("T")
_PARTS = {kind.__name__: kind for kind in (Pairs, Ratings, SideFeatures, Scale, Template)}


def save_fields(value: Any, path: Path) -> None:
    arrays: dict[str, Any] = {}

    def store(array: Any) -> str:
        arrays[name := f"array{len(arrays)}"] = array
        return name

    def pack(part: Any) -> Any:
        if isinstance(part, np.ndarray):
            return {"array": store(part)}
        if isinstance(part, IdMap):
            return {"ids": store(_json_bytes(part.labels.tolist()))}
        if isinstance(part, pa.Array):
            return {"text": store(_json_bytes(part.to_pylist()))}
        if isinstance(part, csr_array):
            return {"csr": [pack(part.data), pack(part.indices), pack(part.indptr), part.shape]}
        if is_dataclass(part):
            named = {field.name: pack(getattr(part, field.name)) for field in fields(part)}
            return {type(part).__name__: named}
        return part

    arrays["index"] = _json_bytes({"format": FORMAT, "value": pack(value)})
    with atomic_path(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def load_fields(kind: type[T], path: Path) -> T:
    kinds = {**_PARTS, kind.__name__: kind}

    def unpack(part: Any) -> Any:
        if isinstance(part, list):
            return tuple(map(unpack, part))
        if not isinstance(part, dict):
            return part
        ((tag, content),) = part.items()
        if tag == "array":
            return arrays[content]
        if tag == "ids":
            return IdMap(json.loads(arrays[content].tobytes()))
        if tag == "text":
            return pa.array(json.loads(arrays[content].tobytes()), pa.string())
        if tag == "csr":
            *buffers, shape = unpack(content)
            return csr_array(tuple(buffers), shape=shape)
        return kinds[tag](**{name: unpack(field) for name, field in content.items()})

    try:
        with Path(path).open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            index = json.loads(arrays["index"].tobytes())
            if index["format"] != FORMAT:
                raise ValueError(f"it has format {index['format']}, not {FORMAT}")
            value: T = unpack(index["value"])
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a saved competition that can be read: {error}") from None
    return value


def _json_bytes(value: Any) -> Any:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)
