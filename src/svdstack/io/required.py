"""Whether rows to predict have the times and the context that a trained model reads."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import bdtrc

from svdstack.data.columns import Column
from svdstack.errors import InputError
from svdstack.io.context import Further, count_filled
from svdstack.io.formats.stream import shown
from svdstack.io.names import plain

ALLOW = "--allow-missing-columns (allow_missing_columns=True in Python)"
_BY_CHANCE = 1e-6
_LEAST_GAPS = 0.05
"""Any cell may be empty with this chance, so that up to four rows are never refused for it."""
_MANY_ROWS = 20


@dataclass(frozen=True, eq=False)
class Usual:
    """What a column was like in training."""

    gaps: float
    """The share of the rows with no value."""
    levels: NDArray[np.int64] | None = None
    """Their hashes, in a column of categories or lists."""
    new_levels: float = 1.0
    """The share of the values that no other row has, and so the chance that the next is new."""

    @staticmethod
    def of(column: Column) -> "Usual":
        missing = pd.isna(column.values)
        if column.kind not in ("category", "list") or missing.all():
            return Usual(float(missing.mean()))
        levels, counts = np.unique(column.hashes()[~missing], return_counts=True)
        return Usual(float(missing.mean()), levels, float((counts == 1).sum() / counts.sum()))


@dataclass(frozen=True, eq=False)
class Required:
    time: str | None
    """The name of the time column, if the model reads it."""
    context: Mapping[str, Usual]

    @property
    def names(self) -> tuple[str, ...]:
        return (*filter(None, [self.time]), *self.context)


NOTHING = Required(None, {})


class ColumnCheck:
    """Takes the rows a chunk at a time, since only all of them show that a column is of no use."""

    def __init__(self, required: Required) -> None:
        self._required = required
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)

    def add(
        self, has_times: bool, further: Mapping[str, Further], context: Mapping[str, Column]
    ) -> None:
        """`context` is what was read from the `further` columns."""
        given = {plain(name): raw for name, raw in further.items()}
        absent = [shown(name) for name in self._required.context if plain(name) not in given]
        if self._required.time and not has_times:
            absent.insert(0, f"times ({shown(self._required.time)})")
        if absent:
            raise _refusal(f"The model was trained with {', '.join(absent)}, which these rows lack")
        for name, usual in self._required.context.items():
            column, counts = context[name], self._counts[name]
            counts["rows"] += len(column.values)
            counts["filled"] += count_filled(given[plain(name)])
            counts["read"] += int(pd.notna(column.values).sum())
            if usual.levels is not None:
                counts["known"] += int(np.isin(column.hashes(), usual.levels).sum())

    def finish(self) -> None:
        for name, counts in self._counts.items():
            if fault := _fault(counts, self._required.context[name]):
                raise _refusal(f"The model was trained with {shown(name)}, but {fault}")


def _fault(counts: Counter[str], usual: Usual) -> str | None:
    """Why a column is of no use, unless the training rows show that chance could explain it."""
    rows, filled, read = counts["rows"], counts["filled"], counts["read"]
    too_many_gaps = bdtrc(rows - read - 1, rows, max(usual.gaps, _LEAST_GAPS)) < _BY_CHANCE
    if not filled and too_many_gaps:
        return f"it is empty in all {rows:,} of these rows"
    if read < filled / 2 and (too_many_gaps or not usual.gaps):
        return f"{filled - read:,} of its {filled:,} values here are not written as in training"
    if read >= _MANY_ROWS and not counts["known"] and usual.new_levels**read < _BY_CHANCE:
        return f"it knows none of that column's {read:,} values here"
    return None


def _refusal(fault: str) -> InputError:
    return InputError(f"{fault}. Mend the rows, or accept worse predictions with {ALLOW}.")
