"""The pairs to predict: the test file and the sample, set against the training file."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from svdstack.arrays import Floats
from svdstack.data.interactions import Pairs, Ratings
from svdstack.errors import InputError, counted
from svdstack.io.agreement import why_not_in_test
from svdstack.io.context import Further
from svdstack.io.explanation import Explanation
from svdstack.io.formats.stream import shown
from svdstack.io.ids import less_changed
from svdstack.io.matching import match_rows
from svdstack.io.names import plain
from svdstack.io.options import Purpose, ReadOptions
from svdstack.io.rows import Rows, check_some_are_known, read_keys, read_rows
from svdstack.io.schema.resolver import resolve
from svdstack.io.schema.roles import SIDES, Known
from svdstack.io.submission.ratings import RatingTemplate, Scale, plain_template, template_like
from svdstack.io.table import Table


def read_test(
    test: Table | None,
    sample: Table | None,
    known: Known,
    scale: Scale,
    options: ReadOptions,
    explanation: Explanation,
) -> tuple[Rows, Any, RatingTemplate]:
    """The pairs to predict, their rows in the submission's order, and the template."""

    def read(table: Table, purpose: Purpose, own: ReadOptions) -> Rows:
        rows = read_rows(schema := resolve(table, purpose, own, known), known)
        explanation.add(schema, rows.description)
        return rows

    rows = read(test, "test", options) if test else None
    own = replace(options, ignore_times=True) if test else options
    shape = read(sample, "sample", own) if sample else None
    asked = rows or shape
    assert asked is not None
    if not asked.ids.keys() >= {*SIDES}:
        raise InputError(f"{asked.name} does not name users and items. Give --test as well.")
    check_some_are_known(asked, known)
    order = match_rows(shape, rows) if rows and shape else slice(None)
    if shape or options.test_layout or (options.implicit and _has_a_gap(asked)):
        return asked, order, template_like(shape or asked, scale)
    return asked, order, plain_template(*as_submitted(asked), scale)


def as_submitted(rows: Rows) -> tuple[pd.Categorical, pd.Categorical]:
    """Their users and their items."""
    typed = read_keys(rows.schema)
    return less_changed(typed["user"], rows.users), less_changed(typed["item"], rows.items)


def _has_a_gap(table: Rows) -> bool:
    """A column that is left empty for the predictions."""
    return table.ratings is not None and bool(np.isnan(table.ratings).all())


def find_answers(
    table: Rows, rows: Any, scale: Scale, options: ReadOptions, notes: list[str]
) -> Floats | None:
    if table.ratings is None:
        return None
    values: Floats = table.ratings[rows]
    n_missing = np.count_nonzero(np.isnan(values) | (values == options.history_marker))
    if n_missing == len(values) or values.min() == values.max():
        notes.append(f"The ratings in {table.name} are filler, and are not scored")
    elif n_missing:
        notes.append(
            f"{table.name} has {counted(n_missing, 'row')} with no rating, so it is not scored"
        )
    elif options.implicit and options.liked_from is None and values.min() <= 0 < values.max():
        return (values > 0).astype(np.float32)
    elif options.implicit and not np.isin(values, (0, 1)).all():
        if options.liked_from is not None:
            return (values >= np.float32(options.liked_from)).astype(np.float32)
        notes.append(f"The values in {table.name} are not just 0 and 1, and are not scored")
    elif np.mean((values < scale.low) | (values > scale.high)) > 0.5:
        notes.append(f"The ratings in {table.name} are off the training scale, and are not scored")
    else:
        return values
    return None


def share_times(ratings: Ratings, asked: Pairs, notes: list[str]) -> tuple[Ratings, Pairs]:
    """Times that only one side has could help in validation and then not on the leaderboard."""
    if (ratings.pairs.times is None) == (asked.times is None):
        return ratings, asked
    lacking = "test" if asked.times is None else "training"
    notes.append(f"Times are not used, since the {lacking} file has none")
    return replace(ratings, pairs=replace(ratings.pairs, times=None)), replace(asked, times=None)


def share_context(
    ratings: Ratings, asked: Pairs, rows: Rows, order: Any, options: ReadOptions
) -> tuple[Ratings, Pairs, dict[str, str]]:
    """Without the columns that tell the test rows nothing, and the reason for each."""
    given = {plain(name): raw.take(order) for name, raw in rows.context.items()}
    named, left_out = {*map(plain, options.context_names or ())}, {}
    for name, column in ratings.pairs.context.items():
        raw = given.get(plain(name)) or Further.absent(len(asked))
        if why := why_not_in_test(name, column, asked.context[name], raw, rows.name):
            if plain(name) in named:
                raise InputError(f"--context: {shown(name)} is {why}, so it cannot help there.")
            left_out[name] = why

    def kept(pairs: Pairs) -> Pairs:
        return replace(pairs, context={n: c for n, c in pairs.context.items() if n not in left_out})

    return replace(ratings, pairs=kept(ratings.pairs)), kept(asked), left_out


def count_cold(rated: Pairs, asked: Pairs, notes: list[str]) -> int:
    new_user, new_item = asked.users > rated.users.max(), asked.items > rated.items.max()
    cold_rows = int(np.count_nonzero(new_user | new_item))
    if cold_rows:
        notes.append(
            f"{cold_rows:,} of {len(asked):,} test rows are cold: {new_user.sum():,} have a new "
            f"user, {new_item.sum():,} a new item, {(new_user & new_item).sum():,} both"
        )
    return cold_rows
