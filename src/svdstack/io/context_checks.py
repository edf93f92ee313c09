"""Parsing later rows' context as the training rows' was parsed, and checking that the two agree."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import bdtrc

from svdstack.arrays import Doubles
from svdstack.data.columns import Column, hashes_of
from svdstack.data.text import CellFormat, list_mark, members_of, spelling_key
from svdstack.data.times import DATE_START, DAY, find_unit, to_seconds
from svdstack.errors import InputError
from svdstack.io.context import RawColumn, as_column, find_column
from svdstack.io.formats import shown
from svdstack.io.names import plain
from svdstack.io.numeric_columns import BOOLEANS
from svdstack.io.schema.roles import TrainingInfo

_BY_CHANCE = 1e-3
_FEW_ROWS = 5
_FEW_LEVELS = 50
_NO_AND_YES = (("false", "true"), ("0", "1"), ("no", "yes"), ("n", "y"), ("f", "t"))
_OTHER_UNIT = 30
"""Numbers that are typically so many times larger in one file are counted in something else."""


def context_like(
    raw_columns: Mapping[str, RawColumn], trained: TrainingInfo, n_rows: int
) -> dict[str, Column]:
    """Parse later rows' context as in training. A column that they lack is all missing values."""
    layout = trained.layout
    marks, context = layout.marks or [""] * len(layout.context), {}
    for (name, kind), mark in zip(layout.context, marks, strict=True):
        raw, cell_format = find_column(raw_columns, name, n_rows), CellFormat(kind, mark)
        known = trained.context.get(name)
        if known is not None and known.vectors is not None:
            context[name] = _vectors_like(name, as_column(raw, cell_format, name), known)
        elif known is None or kind == "text":
            context[name] = as_column(raw, cell_format, name)
        elif kind in ("number", "date"):
            context[name] = _numbers_like(raw, cell_format, known)
        else:
            context[name] = _levels_like(raw, cell_format, known)
    return context


def _vectors_like(name: str, column: Column, known: Column) -> Column:
    """Encode text with the training rows' text model, and hold vectors to their length."""
    assert known.vectors is not None
    if model := known.text_model:
        return replace(column, vectors=model.encode([*column.labels.categories]), text_model=model)
    if column.vectors is None or not len(column.vectors):
        return replace(column, vectors=known.vectors[:0])
    if (length := column.vectors.shape[1]) != known.vectors.shape[1]:
        raise InputError(
            f"The vectors of the column {shown(name)} are of unequal length: they had "
            f"{known.vectors.shape[1]:,} numbers in training, and have {length:,} in these rows."
        )
    return column


def _numbers_like(raw: RawColumn, cell_format: CellFormat, known: Column) -> Column:
    """Parse numbers in the format that reads most of them, and puts most in the training range."""
    usual = as_column(raw, cell_format)
    values = known.numbers[:: 1 + len(known.numbers) // 100_000]
    if np.isnan(values).all():
        return usual
    low, middle, high = np.nanquantile(values, [0, 0.5, 1])

    def fit(numbers: NDArray[np.floating]) -> tuple[int, int]:
        return np.isfinite(numbers).sum(), ((numbers >= low) & (numbers <= high)).sum()

    if fit(usual.numbers)[1] == raw.count_filled():
        return usual
    others = _other_parsings(raw, cell_format, middle, is_flag=(low, high) == (0, 1))
    best = max([usual.numbers, *others], key=fit)
    # A row or two beyond the range is no reason to doubt how they are written.
    is_better = fit(best)[0] > fit(usual.numbers)[0] or raw.count_filled() >= _FEW_ROWS
    return replace(usual, values=best) if is_better else usual


def _other_parsings(
    raw: RawColumn, cell_format: CellFormat, middle: float, *, is_flag: bool
) -> Iterator[Doubles]:
    """The column under other decimal marks, date orders and time units, and as booleans."""
    labels = raw.labels()
    are_dates = labels.str.match(DATE_START).mean() > 0.5
    marks = ("", "dmy", "mdy") if are_dates else (".", ",")
    for mark in marks:
        column = as_column(raw, CellFormat("date" if are_dates else "number", mark))
        numbers = np.asarray(column.values, np.float64)
        if are_dates == (cell_format.kind == "date"):
            yield numbers
        elif cell_format.kind == "date":  # A spreadsheet's day numbers, or JSON's milliseconds.
            finite = numbers[np.isfinite(numbers)]
            yield to_seconds(numbers, find_unit(finite, middle)) if len(finite) else numbers
        elif middle > DAY / 10:
            zero, one = to_seconds(np.array([0.0, 1.0]), find_unit(np.array([middle])))
            yield np.round((numbers - zero) / (one - zero), 6)
    if is_flag:
        truths = pd.Series(raw.text.categories).str.lower().map(BOOLEANS).to_numpy(float)
        yield np.append(truths, np.nan)[raw.text.codes]


def _levels_like(raw: RawColumn, cell_format: CellFormat, known: Column) -> Column:
    """Parse categories or lists, respelling new values as the training values they resemble."""
    if (
        cell_format.kind == "list"
        and not raw.labels().str.contains(cell_format.mark, regex=False).any()
    ):
        cell_format = CellFormat("list", list_mark(raw.labels()) or cell_format.mark)
    column = replace(as_column(raw, cell_format), mark=known.mark)
    ours, levels = pd.Series(known.labels.categories), pd.Series(column.labels.categories).copy()
    hashes = hashes_of(known.labels.categories)
    if not (new := ~np.isin(hashes_of(column.labels.categories), hashes)).any():
        return column
    by_key, bare = ours.set_axis(_loose_key(ours)), _loose_key(levels[new])
    spellings = [bare.map(by_key[~by_key.index.duplicated()]), levels[new].str.rstrip(".,;:")]
    # A model file has only its levels' hashes, so each likely spelling is tried.
    keys = [spelling_key(levels[new])]
    if len(levels) <= 2:
        truths = keys[0].map(BOOLEANS).fillna(pd.to_numeric(keys[0], errors="coerce"))
        keys += [truths.map(dict(enumerate(pair))).astype("str") for pair in _NO_AND_YES]
    cased = [one for k in keys for one in (k, k.str.capitalize(), k.str.title(), k.str.upper())]
    spellings += cased + [text + "." for text in cased[:4]]
    spellings += [bare.str.zfill(n) for n in range(1, 11)]
    for spelling in spellings:
        found = spelling[new[spelling.index]].dropna().astype("str")
        found = found[np.isin(hashes_of(pd.Index(found)), hashes)]
        levels[found.index], new[found.index] = found, False
    places, distinct = pd.factorize(levels, sort=True)
    codes = np.append(places, -1)[column.labels.codes]
    return replace(column, values=pd.Categorical.from_codes(codes, pd.Index(distinct, dtype="str")))


def _loose_key(levels: pd.Series) -> pd.Series:
    """`spelling_key`, also without leading zeros, accents, quotes and marks between words."""
    key = spelling_key(levels).str.normalize("NFKD").str.replace("[\u0300-\u036f]", "", regex=True)
    key = key.str.replace(r"""^b?['"](.*)['"]$""", r"\1", regex=True)
    key = key.str.replace(r"([a-z])[-. ]+([a-z])", r"\1\2", regex=True)
    return key.str.replace(r"^0+(\d+)$", r"\1", regex=True)


def why_not_in_test(
    name: str, ours: Column, theirs: Column, raw: RawColumn, file: str
) -> str | None:
    """Why a column would help in validation but not on the test rows, if so.

    `ours` is the training column and `theirs` the test's. A column that was recoded is refused.
    """
    trained, tested = pd.Series(ours.values), pd.Series(theirs.values)
    n_rows, n_filled, n_read = len(tested), raw.count_filled(), int(tested.notna().sum())
    gaps = float(trained.isna().mean())
    if n_filled < (1 - gaps) * n_rows / 10 and gaps ** (n_rows - n_filled) < _BY_CHANCE:
        return f"{'mostly ' * bool(n_filled)}empty in {file}"
    if len(raw.labels()) == 1 and n_filled >= _FEW_ROWS:
        usual = trained.isin(tested.dropna().unique()[:1]).sum() / max(1, trained.notna().sum())
        if usual**n_filled < _BY_CHANCE:
            return f"always the same in {file}"
    unread = pd.Series(raw.text)[tested.isna() & np.isin(raw.text.codes, raw.labels().index)]
    if len(unread) > (gaps + 0.1) * n_rows and ours.kind in ("number", "date"):
        fault = f"{len(unread):,} of its {n_filled:,} values are no {ours.kind}s"
        raise _changed(name, fault, unread.iloc[0], ours, file)
    if n_read < _FEW_ROWS:
        return None
    check_same_unit(name, ours, theirs, file, tail=0.05)
    if ours.kind not in ("category", "list"):
        return None
    levels, known = (_members(column, ours.kind) for column in (tested, trained))
    counts, new = known.value_counts(), levels[~levels.isin(known.unique())]
    if len(new) <= len(levels) / 2 or (counts == 1).sum() > len(known) / 4:
        return None
    # A recoded column has as many levels as before. Really new ones, such as weeks, are fewer.
    n_expected = (counts * len(levels) >= 2 * len(known)).sum()
    if len(counts) > _FEW_LEVELS or 2 * levels.nunique() <= n_expected:
        return f"mostly new values in {file}"
    fault = f"{len(new) / len(levels):.0%} of its values are not in the training file"
    raise _changed(name, fault, new.iloc[0], ours, file)


def check_same_unit(name: str, ours: Column, theirs: Column, file: str, tail: float) -> None:
    """Refuse numbers that seem to be in another unit, and lie outside the training range.

    That range leaves out the share `tail` at each end.
    """
    if ours.kind != "number" or np.isfinite(theirs.values).sum() < _FEW_ROWS:
        return
    trained = pd.Series(ours.values[:: 1 + len(ours.values) // 100_000])
    tested = pd.Series(theirs.values)
    if not min(trained.abs().median(), tested.abs().median()) > 0 or tested.nunique() < 2:
        return
    ratio = tested.abs().median() / trained.abs().median()
    is_apart = not 1 / _OTHER_UNIT < ratio < _OTHER_UNIT
    if is_apart and tested.between(*trained.quantile([tail, 1 - tail])).mean() < 0.1:
        fault = f"its numbers are about {ratio:.2g} times as large"
        raise _changed(name, fault, f"{tested.median():g}", ours, file)


def _members(values: pd.Series, kind: str) -> pd.Series:
    some = values[:: 1 + len(values) // 200_000].dropna().astype("str")
    return members_of(some, "|") if kind == "list" else some


def _changed(name: str, fault: str, theirs: str, ours: Column, file: str) -> InputError:
    example = pd.Series(ours.values).dropna().iloc[0]
    example = pd.Timestamp(example, unit="s") if ours.kind == "date" else example
    return InputError(
        f"The column {shown(name)} has changed in {file}: {fault}. There it has {shown(theirs)}, "
        f"and in the training file {shown(example)}. Write it alike in both, or train without it, "
        "by --context or --no-context."
    )


ALLOW_MISSING = "--allow-missing-columns (allow_missing_columns=True in Python)"
_IMPLAUSIBLE = 1e-6
_LEAST_GAPS = 0.05
"""The least chance assumed for an empty cell. With it, up to four empty rows always pass."""
_MANY_ROWS = 20


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """What a context column was like in training."""

    gaps: float
    """The share of the rows with no value."""
    levels: NDArray[np.int64] | None = None
    """The hashes of its values, if they are categories or lists."""
    new_levels: float = 1.0
    """The share of values that occur once, which estimates the chance of a new value."""

    @staticmethod
    def of(column: Column) -> "ColumnProfile":
        missing = np.asarray(pd.isna(column.values))
        if column.kind not in ("category", "list") or missing.all():
            return ColumnProfile(float(missing.mean()))
        levels, counts = np.unique(column.hashes()[~missing], return_counts=True)
        return ColumnProfile(
            float(missing.mean()), levels, float((counts == 1).sum() / counts.sum())
        )


@dataclass(frozen=True, eq=False)
class RequiredColumns:
    """The columns, other than the ids, that a trained model reads."""

    time: str | None
    """The name of the time column, if the model reads it."""
    context: Mapping[str, ColumnProfile]

    @property
    def names(self) -> tuple[str, ...]:
        return (*filter(None, [self.time]), *self.context)


NONE_REQUIRED = RequiredColumns(None, {})


class ColumnCheck:
    """Checks that rows to predict have the required columns: `add` each chunk, then `finish`."""

    def __init__(self, required: RequiredColumns) -> None:
        self._required = required
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)

    def add(
        self, has_times: bool, raw_columns: Mapping[str, RawColumn], context: Mapping[str, Column]
    ) -> None:
        """Count a chunk's values. `context` is what was parsed from the `raw_columns`."""
        given = {plain(name): raw for name, raw in raw_columns.items()}
        absent = [shown(name) for name in self._required.context if plain(name) not in given]
        if self._required.time and not has_times:
            absent.insert(0, f"times ({shown(self._required.time)})")
        if absent:
            raise _refusal(f"The model was trained with {', '.join(absent)}, which these rows lack")
        for name, usual in self._required.context.items():
            column, counts = context[name], self._counts[name]
            counts["rows"] += len(column.values)
            counts["filled"] += given[plain(name)].count_filled()
            counts["read"] += int(np.sum(pd.notna(column.values)))
            if usual.levels is not None:
                counts["known"] += int(np.isin(column.hashes(), usual.levels).sum())

    def finish(self) -> None:
        for name, counts in self._counts.items():
            if fault := _fault(counts, self._required.context[name]):
                raise _refusal(f"The model was trained with {shown(name)}, but {fault}")


def _fault(counts: Counter[str], usual: ColumnProfile) -> str | None:
    """Why a column is of no use, unless the training rows show that chance could explain it."""
    rows, filled, read = counts["rows"], counts["filled"], counts["read"]
    too_many_gaps = bdtrc(rows - read - 1, rows, max(usual.gaps, _LEAST_GAPS)) < _IMPLAUSIBLE
    if not filled and too_many_gaps:
        return f"it is empty in all {rows:,} of these rows"
    if read < filled / 2 and (too_many_gaps or not usual.gaps):
        return f"{filled - read:,} of its {filled:,} values here are not written as in training"
    if read >= _MANY_ROWS and not counts["known"] and usual.new_levels**read < _IMPLAUSIBLE:
        return f"it knows none of that column's {read:,} values here"
    return None


def _refusal(fault: str) -> InputError:
    return InputError(f"{fault}. Mend the rows, or accept worse predictions with {ALLOW_MISSING}.")
