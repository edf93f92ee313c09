"""Ids and numbers as the text of a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.atomic import atomic_path
from svdstack.errors import InputError
from svdstack.io.formats.sheet import Text


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """`atomic_path`, with a message for a path that cannot be written."""
    try:
        with atomic_path(Path(path)) as partial:
            yield partial
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be written: {reason}.") from None


def write_csv(columns: dict[str, Any], path: Path) -> Path:
    """Write text (as Categoricals) and numbers, quoting only what needs it. NaN is left empty."""
    n_rows = len(next(iter(columns.values())))
    with new_file(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(quoted(pa.array(list(columns)), ",").to_pylist()) + "\n")
        for start in range(0, n_rows, 1_000_000):
            parts = [column[start : start + 1_000_000] for column in columns.values()]
            cells = [
                id_text(part, ",") if isinstance(part, pd.Categorical) else number_text(part)
                for part in parts
            ]
            cells = [cell.fill_null("") for cell in cells]
            file.write(whole(joined([joined(cells, ","), "\n"])))
    return path


def id_text(ids: pd.Categorical, quoted_for: str | None = None) -> Text:
    labels = pa.array(ids.categories.to_numpy(object), pa.string())
    return (quoted(labels, quoted_for) if quoted_for else labels).take(
        pa.array(ids.codes, mask=ids.codes < 0)
    )


def number_text(values: Any) -> Text:
    """The shortest text that reads back as the same number."""
    return pa.array(values, from_pandas=True).cast(pa.string())


def quoted(text: Text, sep: str) -> Text:
    needs = pc.or_(
        pc.match_substring(text, sep), pc.match_substring_regex(text, r'["\n]|^([#%]+|//) ')
    )
    if not pc.any(needs).as_py():
        return text
    return pc.if_else(needs, joined(['"', pc.replace_substring(text, '"', '""'), '"']), text)


def joined(parts: list[Text], sep: str = "") -> Text:
    return pc.binary_join_element_wise(*parts, sep)


def whole(lines: Text) -> str:
    return str(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_py())
