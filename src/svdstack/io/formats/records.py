"""JSON: a record on each line, or one document that holds them all."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

from svdstack.errors import InputError
from svdstack.io.formats.sheet import (
    SAMPLE_ROWS,
    Batch,
    NoRowsError,
    Sheet,
    check_width,
    line_place,
)
from svdstack.io.formats.streams import TextFile
from svdstack.io.formats.typed import BATCH_ROWS, cells_as_text, place_of_row

_BYTES_PER_CHARACTER = 12
# Numbers stay text, so that a long id keeps its digits and a rating its spelling.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False).decode

Piece = tuple[Sequence[Any], Callable[[int], str], float]
"""Some records, where each stands, and the share of the file that is read."""


def is_json(opening: str) -> bool:
    """An id in braces or brackets, such as a GUID, does not make a file JSON."""
    starts = r'(\[\s*)?\{\s*"|\[\s*\[|\[\s*\]\s*$|\[(?=.*,).*\][ \t\r]*\n\s*\['
    return re.match(starts, opening.lstrip()) is not None


def open_json(file: TextFile, opening: str) -> Sheet:
    name = str(file.path)
    in_lines = re.match(r"[{\[].*[}\]][ \t\r]*\n\s*[{\[]", opening.lstrip()) is not None
    pieces = partial(_lines, file) if in_lines else partial(_in_pieces, name, _document(file))
    first = next(pieces(), None)
    if first is None:
        raise NoRowsError(f"{name} has no rows of data.")
    named = isinstance(first[0][0], dict)
    _check_shapes(first, named)
    keys = list(dict.fromkeys(chain(*first[0])) if named else range(len(first[0][0])))
    check_width(name, len(keys))

    def batch_of(piece: Piece) -> Batch:
        records, place, progress = piece
        _check_shapes(piece, named, len(keys))

        def column(at: int) -> Any:
            return cells_as_text(row.get(keys[at]) if named else row[at] for row in records)

        return Batch(len(records), cache(column), place, progress)

    head = batch_of((first[0][:SAMPLE_ROWS], *first[1:]))
    return Sheet(
        name=name,
        form="JSON lines" if in_lines else "JSON",
        header=tuple(cells_as_text(keys).to_pylist()) if named else None,
        sample=tuple(tuple(head.column(at).to_pylist()) for at in range(len(keys))),
        batches=lambda: map(batch_of, pieces()),
    )


def _check_shapes(piece: Piece, named: bool, width: int | None = None) -> None:
    records, place, _ = piece
    for row, record in enumerate(records):
        if not isinstance(record, dict if named else list):
            raise InputError(f"{place(row)}: this JSON is not a record like the first.")
        if not named and width not in (None, len(record)):
            raise InputError(f"{place(row)}: this JSON has {len(record)} values, not {width}.")


def _lines(file: TextFile) -> Iterator[Piece]:
    for block in file.blocks():
        numbered = enumerate(block.text.split("\n"), block.first_line)
        lines = {number: line for number, line in numbered if line.strip()}
        if lines:
            records = [_parse(line, file, number) for number, line in lines.items()]
            yield records, partial(line_place, file.path, list(lines)), block.progress


def _in_pieces(name: str, records: Sequence[Any]) -> Iterator[Piece]:
    for start in range(0, len(records), BATCH_ROWS):
        yield records[start : start + BATCH_ROWS], partial(place_of_row, name, start), 1.0


def _document(file: TextFile) -> Sequence[Any]:
    """The records of an array, or of an object in one of the forms that pandas and APIs write."""
    content = _parse(file.whole(_BYTES_PER_CHARACTER), file, 1)
    if not isinstance(content, dict):
        return list(content)
    values = list(content.values())
    arrays = [value for value in values if isinstance(value, list)]
    of_records = [array for array in arrays if array and isinstance(array[0], dict)]
    try:
        if len(of_records) == 1:
            return of_records[0]
        if {"columns", "data"} <= content.keys():
            return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]
        if len(arrays) == len(values):
            return [dict(zip(content, row, strict=True)) for row in zip(*arrays, strict=True)]
    except (TypeError, ValueError):
        raise InputError(f"{file.path} is JSON whose rows or columns differ in length.") from None
    if not all(isinstance(value, dict) for value in values):
        return [content]
    if all(key.isdigit() for key in content):
        return values
    rows = dict.fromkeys(chain(*values))
    if len(rows) * len(values) > 10 * sum(map(len, values)):
        raise InputError(f"{file.path} is JSON, but not a list of records with one for each row.")
    return [{name: column.get(row) for name, column in content.items()} for row in rows]


def _parse(text: str, file: TextFile, first_line: int) -> Any:
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        line, problem = first_line + error.lineno - 1, f"{error.msg} (character {error.colno})"
    except RecursionError:
        line, problem = first_line, "it is nested too deeply"
    raise InputError(f"{file.path}, line {line}: this is not valid JSON: {problem}.")
