"""A submission of one number for each test row."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from svdstack.arrays import Floats
from svdstack.data.interactions import Spellings
from svdstack.data.stored import stored
from svdstack.errors import InputError
from svdstack.io.formats.stream import Text
from svdstack.io.rows import Rows
from svdstack.io.submission.sample import template_of
from svdstack.io.submission.template import Template
from svdstack.io.writing import id_text, joined, number_text, type_of_ids
from svdstack.metrics.metric import Submits

MAX_STEPS = 1_001
_TRUTHS = [
    (case(no), case(yes))
    for no, yes in (("false", "true"), ("no", "yes"))
    for case in (str.lower, str.title, str.upper)
]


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


@stored("RatingTemplate")
@dataclass(frozen=True, eq=False)
class RatingTemplate:
    text: Template
    """With a gap for each test row."""
    scale: Scale
    decimal: str = "."
    as_levels: bool = False
    """Write the training file's levels as that file does: `1.0`, `05` or `yes`."""
    truths: Sequence[str] = ()
    """The sample's words for the levels 0 and 1, such as `False` and `True`, if it has words."""

    def __len__(self) -> int:
        return len(self.text)

    def holding(self, submits: Submits, scale: Scale) -> RatingTemplate:
        """A copy that writes what a metric scores: numbers on this scale, levels or chances."""
        scale = Scale(0, 1) if submits == "probability" else scale
        if self.truths and scale.levels.tolist() == [0, 1]:
            scale = replace(scale, spellings=tuple(zip((0.0, 1.0), self.truths, strict=True)))
        return replace(self, scale=scale, as_levels=submits == "level")

    def write(self, predictions: ArrayLike, path: Path) -> Path:
        """Write one prediction for each test row. On any error, `path` is left as it was."""
        return self.text.write(self.texts(predictions), path)

    def texts(self, predictions: ArrayLike) -> Text:
        """What goes in the gaps."""
        values = np.asarray(predictions, np.float32)
        self._check_values(values)
        written = self.scale.spell if self.as_levels else number_text
        numbers = pc.replace_substring(written(self.scale.snap(values)), ".", self.decimal)
        return self.text.escaped(numbers)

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


def plain_template(users: pd.Categorical, items: pd.Categorical, scale: Scale) -> RatingTemplate:
    """`user,item,rating`."""
    columns = ("user", type_of_ids(users)), ("item", type_of_ids(items)), ("rating", "int64/double")
    text = Template.of_columns([id_text(users), id_text(items), None], len(users), columns)
    return RatingTemplate(text, scale)


def template_like(rows: Rows, scale: Scale) -> RatingTemplate:
    """The table's own layout, with predictions in its rating column or else after the last."""
    schema, table = rows.schema, rows.schema.table
    if table.stream.syntax == "blocks":
        has_returns = table.stream.verbatim and "\r\n" in table.stream.verbatim()
        return RatingTemplate(
            _in_blocks(id_text(rows.items), "\r\n" if has_returns else "\n"), scale
        )
    if table.stream.syntax == "matrix" and schema.purpose == "sample":
        raise InputError(
            f"{table.name} is a sparse matrix, and none is written. Give it as --test."
        )
    if table.source_rows is not None and table.stream.verbatim and table.stream.syntax != "json":
        raise InputError(f"{table.name} has lists of items, and so no place for each prediction.")
    gap = next(iter(schema.all_of("rating")), table.width)
    cells = schema.cells("rating")
    filler, declared = (cells.examples, cells.declared) if cells else ([], None)
    text = template_of(schema, {gap: f"{declared or 'int64'}/double/bool"})[0]
    has_commas = any(re.fullmatch(r"-?\d+,\d+", value) for value in filler)
    is_told = schema.options.decimal == "," and text.sep != ","
    truths = next((words for words in _TRUTHS if filler and {*filler} <= {*words}), ())
    return RatingTemplate(text, scale, "," if has_commas or is_told else ".", truths=truths)


def _in_blocks(items: Text, line_end: str) -> Template:
    """The Netflix Prize's: a heading for each run of an item, and then bare predictions."""
    starts = np.append(True, np.asarray(pc.not_equal(items[1:], items[:-1])))
    before = pc.if_else(pa.array(starts), joined([items, f":{line_end}"]), "")
    return Template("", before, pa.repeat(line_end, len(items)), "lines", suffix=".txt")
