"""A ratings file with its ids encoded, its history set apart and its duplicates settled."""

from dataclasses import dataclass

from svdstack.errors import InputError
from svdstack.features.ids import IdMap
from svdstack.features.ratings import Pairs, Ratings
from svdstack.features.repeats import find_repeats
from svdstack.files.duplicates import merge_repeats
from svdstack.files.options import ReadOptions
from svdstack.files.submission import Scale
from svdstack.files.table import check_columns_are_plausible, read_table
from svdstack.files.tables.sheet import shown
from svdstack.files.tables.sources import Source
from svdstack.plurals import counted

MIN_RATINGS = 10
_OUTCOMES = {
    "last": "the later rating wins",
    "first": "the earlier rating wins",
    "mean": "their mean is used",
    "keep": "all are kept",
}


@dataclass(frozen=True, eq=False)
class TrainingFile:
    name: str
    users: IdMap
    items: IdMap
    """Ids with a rating come first, then those that only have the history marker."""
    ratings: Ratings
    marked: Pairs
    """The rows that had the history marker for a rating."""
    scale: Scale
    has_repeats: bool
    column_names: dict[str, str]
    columns_certain: bool
    notes: tuple[str, ...]


def read_training_file(source: Source, options: ReadOptions) -> TrainingFile:
    table = read_table(source, "train", options)
    check_columns_are_plausible(table)
    assert table.ratings is not None
    name, notes = table.name, [table.description]
    column_names, certain = table.names, table.columns.certain

    rated = table.rated_rows(options.history_marker)
    users, user_codes = IdMap().extend(table.users[rated])
    items, item_codes = IdMap().extend(table.items[rated])
    times = None if table.times is None else table.times[rated]
    ratings = Ratings(Pairs(user_codes, item_codes, times), table.ratings[rated])
    marked = Pairs.empty()
    if not isinstance(rated, slice):
        users, marked_users = users.extend(table.users[~rated])
        items, marked_items = items.extend(table.items[~rated])
        marked = Pairs(marked_users, marked_items)
        notes.append(f"{len(marked):,} rows with the rating {options.history_marker:g} are history")
    # At a hundred million rows, the table's ids must go before the search for duplicates.
    del table, user_codes, item_codes, times

    _check_ratings(name, ratings)
    scale = Scale.of(ratings.values, rounded=options.round_to_scale)
    rows, starts = find_repeats(ratings.pairs)
    if len(rows):
        if options.duplicates == "error":
            user = users.labels[ratings.pairs.users[rows[0]]]
            item = items.labels[ratings.pairs.items[rows[0]]]
            raise InputError(
                f"{name} has {counted(len(starts), 'pair')} rated more than once, such as user "
                f"{shown(user)} and item {shown(item)}. Choose another rule with --duplicates."
            )
        notes.append(
            f"{counted(len(starts), 'pair')} rated more than once, in {len(rows):,} rows: "
            f"{_OUTCOMES[options.duplicates]} (--duplicates)"
        )
        ratings = merge_repeats(ratings, rows, starts, options.duplicates)
        _check_ratings(name, ratings)
    return TrainingFile(
        name=name,
        users=users,
        items=items,
        ratings=ratings,
        marked=marked,
        scale=scale,
        has_repeats=len(rows) > 0 and options.duplicates == "keep",
        column_names=column_names,
        columns_certain=certain,
        notes=tuple(notes),
    )


def _check_ratings(name: str, ratings: Ratings) -> None:
    values = ratings.values
    if len(values) > 1 and values.min() == values.max():
        raise InputError(
            f"Every rating in {name} is {values[0]:g}, so this is implicit data: it tells what "
            "was seen, not how it was liked. It can serve as --history beside real ratings."
        )
    if len(values) < MIN_RATINGS:
        raise InputError(
            f"{name} has only {counted(len(values), 'rating')}. {MIN_RATINGS} are needed."
        )
