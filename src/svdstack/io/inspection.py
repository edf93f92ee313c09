"""What is in a file of ratings or pairs, as it was understood."""

from dataclasses import dataclass

import numpy as np

from svdstack.features.ids import IdMap
from svdstack.features.ratings import Floats, Pairs
from svdstack.features.repeats import find_repeats
from svdstack.io.formats.sources import Source
from svdstack.io.options import DEFAULT_OPTIONS, ReadOptions
from svdstack.io.table import check_columns_are_plausible, read_table
from svdstack.io.training_file import MIN_RATINGS

MAX_BARS = 21


@dataclass(frozen=True)
class Inspection:
    description: str
    rows: int
    """Rows with a rating, or with none in a file of pairs. Repeated pairs count each time."""
    users: int
    items: int
    sparsity: float
    """The share of the users x items matrix that is empty."""
    duplicates: int
    """Rows that repeat an earlier row's pair."""
    history_rows: int
    rating_min: float | None
    rating_max: float | None
    rating_mean: float | None
    histogram: dict[str, int]
    has_time: bool
    first_time: str | None
    last_time: str | None
    notes: tuple[str, ...]
    """What may be amiss."""


def inspect_file(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Inspection:
    table = read_table(source, "train" if options.train_ratings else "any", options)
    check_columns_are_plausible(table)
    rows = table.rated_rows(options.history_marker)
    users, user_codes = IdMap().extend(table.users[rows])
    items, item_codes = IdMap().extend(table.items[rows])
    repeated, starts = find_repeats(Pairs(user_codes, item_codes))
    duplicates = len(repeated) - len(starts)
    values = None if table.ratings is None else table.ratings[rows]
    times = None if table.times is None else table.times[rows]
    return Inspection(
        description=table.description,
        rows=len(user_codes),
        users=len(users),
        items=len(items),
        sparsity=1 - (len(user_codes) - duplicates) / (len(users) * len(items)),
        duplicates=duplicates,
        history_rows=len(table) - len(user_codes),
        # Through text, so that the float32 nearest to 0.1 is shown as 0.1.
        rating_min=None if values is None else float(str(values.min())),
        rating_max=None if values is None else float(str(values.max())),
        rating_mean=None if values is None else float(values.mean(dtype=np.float64)),
        histogram={} if values is None else _histogram(values),
        has_time=times is not None,
        first_time=None if times is None else _moment(times.min()),
        last_time=None if times is None else _moment(times.max()),
        notes=(*table.doubts, *_too_few(values)),
    )


def _too_few(values: Floats | None) -> list[str]:
    if values is None or len(values) >= MIN_RATINGS:
        return []
    return [f"This can be a test file, but training needs {MIN_RATINGS} ratings."]


def _histogram(values: Floats) -> dict[str, int]:
    distinct, counts = np.unique(values, return_counts=True)
    labels = [np.format_float_positional(value, trim="-") for value in distinct[:MAX_BARS]]
    if len(distinct) > MAX_BARS:
        counts, edges = np.histogram(distinct.astype(float), 10, weights=counts)
        labels = [f"{edges[bar]:.7g} to {edges[bar + 1]:.7g}" for bar in range(10)]
    return dict(zip(labels, counts.tolist(), strict=True))


def _moment(seconds: float) -> str:
    return str(np.datetime64(round(seconds), "s")).replace("T", " ")
