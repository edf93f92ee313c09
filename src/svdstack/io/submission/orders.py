"""A submission that puts given candidates in order: as lists of items, as ranks or as scores."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike

from svdstack.arrays import Codes, Doubles, Mask, Offsets
from svdstack.data.stored import stored
from svdstack.data.times import places_within
from svdstack.io.formats import Text
from svdstack.io.submission.lists import ListTemplate
from svdstack.io.writing import Template, number_text


@stored("NumberGaps")
@dataclass(frozen=True, eq=False)
class NumberGaps:
    """Gaps that each take one candidate's rank, or its score, which is 1 / its rank."""

    text: Template
    entries: Codes
    """The candidate of each gap."""
    are_scores: Mask
    first_rank: int


@stored("OrderTemplate")
@dataclass(frozen=True, eq=False)
class OrderTemplate:
    """Writes each group's order, from an estimate for each row of the test."""

    groups: Codes
    """The group of each candidate that is written. They ascend."""
    rows: Codes
    """Its row of the test. Of two equal estimates, the earlier row comes first."""
    layout: ListTemplate | NumberGaps
    items: Codes | None = None
    """Its item, if the lists hold items. Otherwise they hold each candidate's rank or score."""

    @property
    def text(self) -> Template:
        return self.layout.text

    def write(self, estimates: ArrayLike, path: Path) -> Path:
        """An error leaves `path` as it was."""
        order = np.lexsort((self.rows, -np.asarray(estimates, np.float32)[self.rows], self.groups))
        places = np.empty(len(order), np.int32)
        places[order] = places_within(self.groups)
        if isinstance(layout := self.layout, NumberGaps):
            count = int(places.max()) + 1
            texts = pa.concat_arrays([rank_texts(count, layout.first_rank), score_texts(count)])
            at = places[layout.entries] + layout.are_scores * count
            return layout.text.write(layout.text.escaped(texts.take(at)), path)
        codes = places if self.items is None else self.items[order]
        starts = np.searchsorted(self.groups, np.arange(self.groups[-1] + 2))

        def lists_of(owners: Codes) -> Codes:
            at = starts[owners, None] + np.arange(layout.length)
            return np.where(at < starts[owners + 1, None], codes.take(at, mode="clip"), -1)

        return layout.write_from(lists_of, path)


def rank_texts(n_places: int, first_rank: int) -> Text:
    return number_text(first_rank + np.arange(n_places))


def score_texts(n_places: int) -> Text:
    return number_text((1 / (1 + np.arange(n_places))).astype(np.float32))


def first_rank_of(numbers: Doubles, groups: Offsets | Codes) -> int | None:
    """0 or 1 if the numbers count each group's candidates from there, in any order."""
    offsets = numbers - (pd.Series(numbers).groupby(groups).rank(method="first").to_numpy() - 1)
    return int(offsets[0]) if offsets[0] in (0, 1) and not np.ptp(offsets) else None
