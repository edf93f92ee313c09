"""JSON: a record on each line, or one document that holds them all."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from svdstack.errors import InputError
from svdstack.io.formats.stream import Batch, Stream, check_width, line_place, row_place
from svdstack.io.formats.text import TextFile
from svdstack.io.formats.typed import BATCH_ROWS, batch_of, from_python
from svdstack.io.names import count_meanings

_BYTES_PER_CHARACTER = 12
# Numbers stay text, so that a long id keeps its digits and a rating its spelling.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False).decode


def is_json(start: str) -> bool:
    """An id in braces or brackets, such as a GUID, does not make a file JSON."""
    starts = r'(\[\s*)?\{\s*"|\[\s*\[|\[\s*\]\s*$|\[(?=.*,).*\][ \t\r]*\n\s*\['
    return re.match(starts, start.lstrip()) is not None


def open_json(file: TextFile, *, keyed: bool = False) -> Stream:
    """In a `keyed` table, which is about users or items, the keys or the index are its ids."""
    in_lines = re.match(r"[{\[].*[}\]][ \t\r]*\n\s*[{\[]", file.start().lstrip()) is not None
    form = "JSON lines" if in_lines else "JSON"
    batches = partial(_lines, file) if in_lines else partial(_document, file, keyed)
    verbatim = partial(file.whole, verbatim=True)
    return Stream(str(file.path), form, batches, "json", ",", verbatim)


def _lines(file: TextFile) -> Iterator[Batch]:
    for block in file.blocks():
        numbered = enumerate(block.text.split("\n"), block.first_line)
        if lines := {number: line for number, line in numbered if line.strip()}:
            records = [_parse(line, file, number) for number, line in lines.items()]
            yield _batch(file, records, partial(line_place, file.path, list(lines)), block.progress)


def _document(file: TextFile, keyed: bool) -> Iterator[Batch]:
    content = _parse(file.whole(_BYTES_PER_CHARACTER), file, 1)
    try:
        records = _records_in(content, keyed) if isinstance(content, dict) else content
    except (TypeError, ValueError):
        raise InputError(
            f"{file.path} is JSON, but not a table with a record for each row."
        ) from None
    for start in range(0, len(records), BATCH_ROWS):
        place = partial(row_place, str(file.path), start)
        yield _batch(file, records[start : start + BATCH_ROWS], place, 1.0)


def _batch(
    file: TextFile, records: Sequence[Any], place: Callable[[int], str], progress: float
) -> Batch:
    named = isinstance(records[0], dict)
    for row, record in enumerate(records):
        if not isinstance(record, dict if named else list):
            raise InputError(f"{place(row)}: this JSON is not a record like the first.")
    if not named and len(set(map(len, records))) > 1:
        records = [{0: next(iter(record), None), 1: record[1:]} for record in records]
    elif not named:
        records = [dict(enumerate(record)) for record in records]
    keys = dict.fromkeys(chain(*records))
    check_width(file.path, len(keys))
    columns = [(key, from_python([record.get(key) for record in records])) for key in keys]
    return replace(batch_of(columns, str(file.path)), place=place, progress=progress)


def _records_in(content: dict[str, Any], keyed: bool) -> Sequence[Any]:
    """The forms that pandas and APIs write, and objects whose keys are users or row ids."""
    values = list(content.values())
    arrays = [value for value in values if isinstance(value, list)]
    of_records = [array for array in arrays if array and isinstance(array[0], dict)]
    are_ids = _are_ids(content)
    if len(of_records) == 1 and not are_ids:
        return of_records[0]
    if {"columns", "data"} <= content.keys():
        records = [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]
        return _with_keys(content["index"], records) if keyed and "index" in content else records
    if isinstance(content.get("data"), dict) and not count_meanings(content):
        return _records_in(content["data"], keyed)
    if len(arrays) == len(values):
        are_columns = len(set(map(len, arrays))) == 1 and len(arrays) <= len(arrays[0])
        if are_ids or not (are_columns or count_meanings(content)):
            key, name = ("id", "values") if keyed else ("user", "items")
            return [{key: one, name: members} for one, members in content.items()]
        return [dict(zip(content, row, strict=True)) for row in zip(*arrays, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return [{"id": key, "value": v} for key, v in content.items()] if are_ids else [content]
    inner = dict.fromkeys(chain(*values))
    is_full = all(len(value) == len(inner) for value in values)
    if not (is_full or keyed or count_meanings(content)) and _are_ids(inner):
        entries = ((u, i, r) for u, own in content.items() for i, r in own.items())
        return [{"user": user, "item": item, "rating": value} for user, item, value in entries]
    is_in_doubt = keyed and are_ids == _are_ids(inner) and not count_meanings(content)
    has_a_record_for_each_key = len(content) > len(inner) if is_in_doubt else are_ids
    if has_a_record_for_each_key and (keyed or count_meanings(inner)):
        has_lists = not keyed and all(isinstance(one, list) for one in values[0].values())
        return _with_keys(content, values, "user" if has_lists else "")
    if len(inner) * len(values) > 10 * sum(map(len, values)):
        raise ValueError
    records = [{name: column.get(row) for name, column in content.items()} for row in inner]
    return _with_keys(inner, records) if keyed else records


def _with_keys(keys: Iterable[Any], records: Sequence[Any], name: str = "") -> list[Any]:
    return [{name: key} | record for key, record in zip(keys, records, strict=True)]


def _are_ids(keys: dict[str, Any]) -> bool:
    return all(re.search(r"\d", key) for key in keys) and not count_meanings(keys)


def _parse(text: str, file: TextFile, first_line: int) -> Any:
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        line, problem = first_line + error.lineno - 1, f"{error.msg} (character {error.colno})"
    except RecursionError:
        line, problem = first_line, "it is nested too deeply"
    raise InputError(f"{file.path}, line {line}: this is not valid JSON: {problem}.")
