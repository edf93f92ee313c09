"""A folder that holds one table in several files, as Spark and Dask write it."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from svdstack.errors import InputError
from svdstack.io.formats.sheet import SAMPLE_ROWS, Batch, NoRowsError, Sheet
from svdstack.io.formats.streams import is_data_file


def files_in(folder: Path) -> list[Path]:
    """The data files, with those of partitions such as `year=2024`. `part-2` precedes `part-10`."""
    files = []
    for path in folder.iterdir():
        if is_data_file(path.name) and not path.name.startswith("_"):
            files += files_in(path) if "=" in path.name and path.is_dir() else [path]
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def check_are_parts(folder: Path, files: Sequence[Path]) -> None:
    """Parts differ only in their numbers. Joining `train.csv` and `test.csv` would be a leak."""
    shapes = {re.sub(r"[0-9a-f-]{32,}|\d+", "0", file.name) for file in files}
    if len(shapes) != 1 or "0" not in shapes.pop() or any(file.is_dir() for file in files):
        names = ", ".join(file.name for file in files[:6]) or "no data file"
        raise InputError(
            f"{folder} is a folder, and holds {names}. Name a file, or a folder of numbered parts."
        )


def open_parts(folder: Path, files: Sequence[Path], open_part: Callable[[Path], Sheet]) -> Sheet:
    if any(file.parent != folder for file in files):
        raise InputError(f"{folder} keeps a column in its subfolders' names. Save it as Parquet.")

    def sheets() -> Iterator[tuple[int, Sheet]]:
        for number, file in enumerate(files):
            with suppress(NoRowsError):
                yield number, open_part(file)

    def alike() -> Iterator[tuple[int, Sheet]]:
        for number, sheet in sheets():
            if sheet.width != first.width or sheet.header not in (None, first.header):
                raise InputError(f"{sheet.name} does not have the columns of {first.name}.")
            yield number, sheet

    def batches() -> Iterator[Batch]:
        for number, sheet in alike():
            for batch in sheet.batches():
                yield replace(batch, progress=(number + batch.progress) / len(files))

    found = next(sheets(), None)
    if found is None:
        raise NoRowsError(f"{folder} has no rows of data.")
    first = found[1]
    sample: list[tuple[str, ...]] = [()] * first.width
    for _, sheet in alike():
        sample = [(*a, *b)[:SAMPLE_ROWS] for a, b in zip(sample, sheet.sample, strict=True)]
        if len(sample[0]) == SAMPLE_ROWS:
            break
    form = f"{first.form}, in {len(files):,} parts" if len(files) > 1 else first.form
    return replace(first, name=str(folder), form=form, sample=tuple(sample), batches=batches)
