"""The shape of a submission, and writing one that is checked before it is put in place."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from svdstack.errors import InputError
from svdstack.features.arrays import Spellings
from svdstack.features.ratings import Floats
from svdstack.features.tags import stored
from svdstack.io.formats.sheet import Sheet, Text
from svdstack.io.formats.streams import PACKED_SUFFIXES
from svdstack.io.options import ReadOptions
from svdstack.io.rating_column import TRUTHS
from svdstack.io.table import Table
from svdstack.io.writing import id_text, joined, new_file, number_text, quoted, whole
from svdstack.metrics.metric import Submits

PLAIN_HEADER = "user,item,rating"
MAX_STEPS = 1_001


@stored("Scale")
@dataclass(frozen=True)
class Scale:
    """The range of the training ratings, and the values to round to if that was asked for."""

    low: float
    high: float
    steps: Sequence[float] = ()
    spellings: Spellings = ()
    """Empty if the ratings are too many to be levels."""

    @staticmethod
    def of(ratings: Floats, *, rounded: bool, spellings: Spellings = ()) -> Scale:
        low, high = float(ratings.min()), float(ratings.max())
        if not rounded:
            return Scale(low, high, (), spellings)
        # Through text, since the steps of a scale are short decimals and float32 has none.
        seen = np.unique(ratings)[: MAX_STEPS + 1].astype(str).astype(float)
        step = np.diff(seen).min().round(6)
        places = (seen - seen[0]) / max(step, 1e-6)
        if np.allclose(places, places.round(), atol=1e-3) and high - low < 1e5 * step:
            seen = (seen[0] + step * np.arange(round((high - low) / step) + 1)).round(6)
        elif len(seen) > MAX_STEPS // 10:
            raise InputError("The ratings are not on a scale with steps: drop --round-to-scale.")
        return Scale(low, high, seen.clip(low, high).tolist(), spellings)

    @property
    def levels(self) -> Floats:
        return np.array([level for level, _ in self.spellings], np.float32)

    def spell(self, values: Floats) -> Text:
        """Levels as the training file writes them, and any other value as a plain number."""
        spelt = pa.array([text for _, text in self.spellings], pa.string())
        found = pc.index_in(pa.array(values), pa.array(self.levels))
        return pc.coalesce(spelt.take(found), number_text(values))

    def snap(self, values: Floats) -> Floats:
        if not self.steps:
            return values
        steps = np.array(self.steps, np.float32)
        return steps[np.searchsorted((steps[1:] + steps[:-1]) / 2, values, side="right")]


YES_OR_NO = Scale(0, 1, (), ((0.0, "0"), (1.0, "1")))
"""For given pairs, where the training file has no levels."""


@stored("Template")
@dataclass(frozen=True, eq=False)
class Template:
    """Every line of the submission, with a gap where its prediction goes."""

    before: Text
    after: Text
    """Null on a line that has no prediction: the header, or a block's heading."""
    scale: Scale
    suffix: str = ".csv"
    decimal: str = "."
    encoding: str = "utf-8"
    as_levels: bool = False
    """Write the training file's levels as that file does: `1.0`, `05` or `yes`."""

    def __len__(self) -> int:
        return len(self.after) - int(self.after.null_count)

    def holding(self, submits: Submits, scale: Scale) -> Template:
        """The same for what a metric wants submitted, on this scale of ratings."""
        scale = Scale(0, 1) if submits == "probability" else scale
        return replace(self, scale=scale, as_levels=submits == "level")

    def write(self, predictions: ArrayLike, path: Path) -> Path:
        """Write one prediction for each test row. On any error, `path` is left as it was."""
        values = np.asarray(predictions, np.float32)
        self._check_values(values)
        has_gap = np.asarray(self.after.is_valid())
        written = self.scale.spell if self.as_levels else number_text
        numbers = pc.replace_substring(written(self.scale.snap(values)), ".", self.decimal)
        gaps = numbers.take(pa.array(np.cumsum(has_gap) - 1, mask=~has_gap))
        lines = joined([self.before, gaps.fill_null(""), self.after.fill_null(""), "\n"])
        with new_file(path) as partial:
            partial.write_text(whole(lines), self.encoding, newline="")
            self.check(partial)
        return Path(path)

    def check(self, path: Path) -> None:
        """Refuse a file unless its header, ids, order, row count and values are right."""
        text = pa.array([path.read_text(self.encoding)], pa.large_string())
        lines = pc.split_pattern(text, "\n").flatten()[:-1]
        # A quoted cell may hold line breaks.
        breaks = pc.count_substring(joined([self.before, self.after.fill_null("")]), "\n")
        ends = np.cumsum(np.append(0, np.asarray(breaks) + 1))
        if len(lines) != ends[-1]:
            raise InputError(
                f"The submission has {len(lines):,} lines where {ends[-1]:,} are expected."
            )
        rows_of_lines = pa.LargeListArray.from_arrays(ends, lines)
        lines = pc.binary_join(rows_of_lines, pa.scalar("\n", pa.large_string()))
        numbers = []
        for start in range(0, len(lines), 100_000):
            parts = (part[start : start + 100_000] for part in (lines, self.before, self.after))
            rows = zip(*(part.to_pylist() for part in parts), strict=True)
            numbers.append(np.fromiter(self._read_gaps(rows, start + 1), np.float32))
        self._check_values(np.concatenate(numbers))

    def _read_gaps(
        self, rows: Iterable[tuple[str, str, str | None]], first_line: int
    ) -> Iterable[float]:
        for number, (line, before, after) in enumerate(rows, first_line):
            if after is None and line == before:
                continue
            try:
                if after is None or not line.startswith(before) or not line.endswith(after):
                    raise ValueError
                gap = line[len(before) : len(line) - len(after)]
                yield float(TRUTHS.get(gap.lower(), gap.replace(self.decimal, ".")))
            except ValueError:
                expected = before if after is None else f"{before}<rating>{after}"
                raise InputError(
                    f"Line {number:,} of the submission is {line!r}, not {expected!r}."
                ) from None

    def _check_values(self, values: Floats) -> None:
        if values.shape != (len(self),):
            raise InputError(f"There are {values.size:,} predictions for {len(self):,} test rows.")
        low, high = np.float32(self.scale.low), np.float32(self.scale.high)
        if not (valid := (values >= low) & (values <= high)).all():
            row = int(valid.argmin())
            raise InputError(
                f"The prediction for test row {row + 1:,} is {values[row]:g}, which is not on "
                f"the rating scale, {low:g} to {high:g}."
            )


def plain_template(test: Table, scale: Scale) -> Template:
    """`user,item,rating`, with the test file's ids."""
    before = _plain_ids(test.users, test.items)
    return Template(*_under_header(PLAIN_HEADER, before, pa.repeat("", len(test))), scale)


def template_like(table: Table, scale: Scale, options: ReadOptions) -> Template:
    """The table's own layout, with predictions in its rating column or else after the last."""
    sheet = table.sheet
    suffix = suffix_of(sheet)
    if sheet.in_blocks:
        return Template(*_block_lines(id_text(table.items)), scale, suffix)

    cells, header = cells_of(sheet), header_of(sheet)
    gap = table.columns.at.get("rating")
    if gap is None:
        gap, header = sheet.width, header and f"{header}{sheet.sep}rating"
    empty = pa.repeat("", len(table))
    before = joined([*cells[:gap], empty], sheet.sep)
    after = joined([empty, *cells[gap + 1 :]], sheet.sep)
    filler = sheet.sample[gap] if gap < sheet.width else ()
    has_commas = options.decimal == "," or any(re.fullmatch(r"-?\d+,\d+", v) for v in filler)
    decimal = "," if has_commas and sheet.sep != "," else "."
    encoding = options.encoding or "utf-8"
    return Template(*_under_header(header, before, after), scale, suffix, decimal, encoding)


def suffix_of(sheet: Sheet) -> str:
    stem = Path(sheet.name.lower())
    suffix = (stem.with_suffix("") if stem.suffix in PACKED_SUFFIXES else stem).suffix
    if suffix in (".csv", ".tsv", ".txt", ".dat"):
        return suffix
    return ".csv" if sheet.sep in ",;" and not sheet.in_blocks else ".txt"


def header_of(sheet: Sheet) -> str | None:
    if sheet.header_line is None and sheet.header:
        return ",".join(quoted(pa.array(sheet.header), ",").to_pylist())
    return sheet.header_line


def cells_of(sheet: Sheet) -> list[Text]:
    """Each column, ready to be written again."""
    batches = list(sheet.batches())
    return [
        quoted(pa.concat_arrays([batch.column(at) for batch in batches]), sheet.sep)
        for at in range(sheet.width)
    ]


def write_predictions(
    chunks: Iterable[tuple[Table, ArrayLike]],
    path: Path,
    spell: Callable[[Floats], Text] = number_text,
) -> int:
    """Stream `user,item,rating` as `plain_template` writes it, and count the rows."""
    n_rows = 0
    with new_file(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        file.write(PLAIN_HEADER + "\n")
        for table, predictions in chunks:
            numbers = spell(np.asarray(predictions, np.float32))
            file.write(whole(joined([_plain_ids(table.users, table.items), numbers, "\n"])))
            n_rows += len(table)
    return n_rows


def _plain_ids(users: pd.Categorical, items: pd.Categorical) -> Text:
    return joined([id_text(users, ","), id_text(items, ","), ""], ",")


def _under_header(header: str | None, before: Text, after: Text) -> tuple[Text, Text]:
    if header is None:
        return before, after
    return (
        pa.concat_arrays([pa.array([header]), before]),
        pa.concat_arrays([pa.nulls(1, pa.string()), after]),
    )


def _block_lines(items: Text) -> tuple[Text, Text]:
    starts = np.append(True, np.asarray(pc.not_equal(items[1:], items[:-1])))
    rows = np.repeat(np.arange(len(items)), 1 + starts)
    is_heading = pa.array(np.append(rows[1:] == rows[:-1], False))
    return (
        pc.if_else(is_heading, joined([items.take(rows), ":"]), ""),
        pc.if_else(is_heading, pa.scalar(None, pa.string()), ""),
    )
