"""A folder that holds one table in several files, as Spark and Dask write it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from svdstack.errors import InputError
from svdstack.io.formats.stream import Batch, NoRowsError, Stream
from svdstack.io.formats.text import is_data_file

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def files_in(folder: Path) -> list[Path]:
    """The data files, with those of partitions such as `year=2024`. `part-2` precedes `part-10`."""
    files = []
    for path in folder.iterdir():
        if is_data_file(path.name) and not path.name.startswith("_"):
            files += files_in(path) if "=" in path.name and path.is_dir() else [path]
    return sorted(
        sorted(files), key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path))
    )


def check_are_parts(folder: Path, files: Sequence[Path]) -> None:
    """Parts differ only in their numbers. Joining `train.csv` and `test.csv` would be a leak."""
    shapes = {re.sub(r"[0-9a-f-]{16,}|\d+", "0", file.name) for file in files}
    if len(shapes) != 1 or "0" not in shapes.pop() or any(file.is_dir() for file in files):
        names = ", ".join(file.name for file in files[:6]) or "no data file"
        raise InputError(
            f"{folder} is a folder, and holds {names}. Name a file, or a folder of numbered parts."
        )


def open_parts(folder: Path, files: Sequence[Path], open_part: Callable[[Path], Stream]) -> Stream:
    """Parts are lined up by their columns' names. A subfolder such as `year=2024` is a column."""

    def streams() -> Iterator[tuple[int, Stream]]:
        for number, file in enumerate(files):
            with suppress(NoRowsError):
                yield number, open_part(file)

    def batches() -> Iterator[Batch]:
        for number, stream in streams():
            keys = [name.partition("=") for name in files[number].relative_to(folder).parts[:-1]]
            for batch in stream.batches():
                if keys and not batch.header:
                    raise InputError(f"{stream.name} needs a header, since its folder is a column.")
                added = {
                    name: "" if value == _NO_VALUE else unquote(value)
                    for name, _, value in keys
                    if name not in (batch.header or ())
                }
                yield replace(
                    batch,
                    header=batch.header and (*batch.header, *added),
                    columns=[*batch.columns, *(pa.repeat(v, len(batch)) for v in added.values())],
                    progress=(number + batch.progress) / len(files),
                )

    if (first := next((stream for _, stream in streams()), None)) is None:
        raise NoRowsError(f"{folder} has no rows of data.")
    form = f"{first.form}, in {len(files):,} parts" if len(files) > 1 else first.form
    return replace(first, name=str(folder), form=form, batches=batches, verbatim=None)
