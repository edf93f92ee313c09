"""A ratings file with its ids encoded, its history set apart and its context understood."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from svdstack.errors import InputError
from svdstack.features.arrays import Layout
from svdstack.features.ids import IdMap
from svdstack.features.ratings import Pairs, Ratings
from svdstack.features.row_order import times_from_order
from svdstack.io.columns import IMPLICIT_ADVICE
from svdstack.io.context import understand
from svdstack.io.formats.sources import Source
from svdstack.io.options import ReadOptions
from svdstack.io.submission import YES_OR_NO, Scale
from svdstack.io.table import check_columns_are_plausible, read_table
from svdstack.plurals import counted

MIN_RATINGS = 10


@dataclass(frozen=True, eq=False)
class TrainingFile:
    name: str
    users: IdMap
    items: IdMap
    """Ids with a rating come first, then those that only have the history marker."""
    ratings: Ratings
    """Repeated pairs included."""
    marked: Pairs
    """The rows that had the history marker for a rating."""
    scale: Scale
    layout: Layout
    column_names: dict[str, str]
    """What the header's names stand for. Those of context are not among them."""
    columns_certain: bool
    notes: tuple[str, ...]
    implicit: bool = False


def read_training_file(
    source: Source, options: ReadOptions, known_names: Mapping[str, str] | None = None
) -> TrainingFile:
    table = read_table(source, "train", options, known_names)
    check_columns_are_plausible(table)
    notes = [table.description]

    rated = table.rated_rows(options.history_marker)
    users, user_codes = IdMap().extend(table.users[rated])
    items, item_codes = IdMap().extend(table.items[rated])
    values = np.ones(len(table), np.float32) if table.ratings is None else table.ratings[rated]
    times = None if table.times is None else table.times[rated]
    if options.in_order:
        if times is not None:
            raise InputError(
                f"{table.name} has times, which already say what came when. Drop --in-order, or "
                "give --ignore-times as well."
            )
        times = times_from_order(user_codes)
    further = {name: column.take(rated) for name, column in table.further.items()}
    context = understand(further, values, times, options)
    if further:
        notes += [context.line(), *(f"Warning: {warning}" for warning in context.warnings)]
    ratings = Ratings(Pairs(user_codes, item_codes, times, context.columns), values)
    marked = Pairs.empty()
    if not isinstance(rated, slice):
        users, marked_users = users.extend(table.users[~rated])
        items, marked_items = items.extend(table.items[~rated])
        when = table.times[~rated] if options.implicit and table.times is not None else None
        marked = Pairs(marked_users, marked_items, when)
        notes.append(f"{len(marked):,} rows with the rating {options.history_marker:g} are history")
    check_ratings(table.name, ratings, implicit=options.implicit)
    spellings = YES_OR_NO.spellings if options.implicit else table.spellings
    return TrainingFile(
        name=table.name,
        users=users,
        items=items,
        ratings=ratings,
        marked=marked,
        scale=YES_OR_NO
        if options.implicit
        else Scale.of(values, rounded=options.round_to_scale, spellings=spellings),
        layout=Layout.of(ratings.pairs, table.id_names, spellings),
        column_names=table.names,
        columns_certain=table.columns.certain,
        notes=(*notes, *(table.doubts if options.needs_ratings else ())),
        implicit=options.implicit,
    )


def check_ratings(name: str, ratings: Ratings, *, implicit: bool) -> None:
    values = ratings.values
    if not implicit and len(values) > 1 and values.min() == values.max():
        raise InputError(
            f"Every rating in {name} is {values[0]:g}, so this is implicit data: it tells what "
            f"was seen, not how it was liked. {IMPLICIT_ADVICE}"
        )
    if len(values) < MIN_RATINGS:
        rows = counted(len(values), "interaction" if implicit else "rating")
        raise InputError(f"{name} has only {rows}. {MIN_RATINGS} are needed.")
