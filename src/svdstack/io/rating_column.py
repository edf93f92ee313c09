"""A file's ratings as they arrive: their values, their spelling and where the extremes stand."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.features.arrays import Spellings
from svdstack.features.cells import MISSING
from svdstack.features.ratings import Floats
from svdstack.io.formats.sheet import Batch, Text, shown
from svdstack.io.options import ReadOptions, Role
from svdstack.io.values import parse_numbers

MAX_RATING = 1e15
MAX_LEVELS = 101
TRUTHS = {"false": 0, "true": 1, "no": 0, "yes": 1, "n": 0, "y": 1, "f": 0, "t": 1}


def are_truths(sample: Sequence[str]) -> bool:
    """Yes or no, true or false. They are read as 1 and 0."""
    words = {value.lower() for value in sample} - {*MISSING}
    return bool(words) and words <= TRUTHS.keys()


def truth_values(text: Text) -> NDArray[np.float64]:
    """NaN for any other text."""
    found = pc.index_in(pc.utf8_lower(text), pa.array(TRUTHS.keys(), pa.string()))
    return np.array(pa.array(TRUTHS.values(), pa.float64()).take(found).fill_null(np.nan))


class RatingColumn:
    def __init__(self, column: int, sample: Sequence[str], role: Role, options: ReadOptions):
        self._column, self._role, self._options = column, role, options
        self._in_words = are_truths(sample)
        self._spellings: dict[float, str] = {}
        self._places: dict[float, Callable[[], str]] = {}

    @property
    def spellings(self) -> Spellings:
        """Empty if the ratings are too many to be levels."""
        return () if len(self._spellings) > MAX_LEVELS else tuple(sorted(self._spellings.items()))

    def place_of(self, extreme: float) -> str:
        return self._places[extreme]()

    def parse(self, batch: Batch) -> Floats:
        """NaN for a bad rating, where those are allowed."""
        text, options = batch.column(self._column), self._options
        if self._in_words:
            values = truth_values(text)
        else:
            values = parse_numbers(batch, self._column, options.decimal)
        bad = ~(np.abs(values) <= MAX_RATING)
        trains = self._role in ("train", "any")
        if self._role in ("test", "sample") or (trains and options.drop_bad_ratings):
            values[bad] = np.nan
        elif bad.any():
            row = int(bad.argmax())
            value = text[row].as_py()
            problem = f"{shown(value)} is not a finite number" if value else "is empty"
            hint = " Mend it, or leave such rows out with --drop-bad-ratings." if trains else ""
            if value and bad.all():
                hint = " Labels other than yes and no, or true and false, must be made numbers."
            raise batch.error(row, f"the rating {problem}.{hint}")
        ratings = values.astype(np.float32)
        if trains:
            self._remember(batch, ratings)
        return ratings

    def _remember(self, batch: Batch, ratings: Floats) -> None:
        marker = self._options.history_marker
        rated = ratings if marker is None else ratings[ratings != np.float32(marker)]
        few = len(self._spellings) <= MAX_LEVELS
        levels = pd.unique(rated) if few else rated
        levels = levels[~np.isnan(levels)]
        if not len(levels):
            return

        def row_of(level: float) -> int:
            return int((ratings == np.float32(level)).argmax())

        for level in {*levels[: (MAX_LEVELS + 1) * few].tolist()} - self._spellings.keys():
            self._spellings[level] = self._spelling(batch, row_of(level), level)
        known = [*self._places, float(levels.min()), float(levels.max())]
        self._places = {
            extreme: self._places.get(extreme) or partial(batch.place, row_of(extreme))
            for extreme in (min(known), max(known))
        }

    def _spelling(self, batch: Batch, row: int, level: float) -> str:
        """With a point and no marks for thousands, which a submission's separator might split."""
        text: str = batch.column(self._column)[row].as_py().replace(",", ".")
        if self._in_words or np.float32(pd.to_numeric(text, errors="coerce")) == level:
            return text
        return np.format_float_positional(np.float32(level), trim="-")
