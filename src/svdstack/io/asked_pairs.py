"""The pairs to predict: the test file and the sample, set against the training file."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from svdstack.errors import InputError
from svdstack.features.arrays import Layout
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.io.formats.sheet import Sheet
from svdstack.io.matching import match_rows
from svdstack.io.options import ReadOptions, Role
from svdstack.io.submission import Scale, Template, plain_template, template_like
from svdstack.io.table import Table, read_table
from svdstack.io.training_file import TrainingFile
from svdstack.plurals import counted


def read_test(
    test: Sheet | None,
    sample: Sheet | None,
    rated: TrainingFile,
    options: ReadOptions,
    notes: list[str],
) -> tuple[Table, Any, Template]:
    """The table of pairs to predict, its rows in the submission's order, and the template."""

    def read(sheet: Sheet, role: Role, layout: Layout | None) -> Table:
        table = read_table(sheet, role, options, rated.column_names, layout)
        notes.append(table.description)
        return table.with_zeros(rated.users, rated.items)

    # The times of a test file tell their own unit.
    layout = replace(rated.layout, moment=None)
    table = None if test is None else read(test, "test", layout)
    if sample is None:
        assert table is not None
        if options.test_layout or (options.implicit and _has_a_gap(table)):
            return table, slice(None), template_like(table, rated.scale, options)
        return table, slice(None), plain_template(table, rated.scale)

    shape = read(sample, "sample", None if test else layout)
    template = template_like(shape, rated.scale, options)
    if table is not None:
        return table, match_rows(shape, table), template
    if not {"user", "item"} <= shape.ids.keys():
        raise InputError(f"{shape.name} does not name users and items. Give --test as well.")
    return shape, slice(None), template


def _has_a_gap(table: Table) -> bool:
    """A column that is left empty for the predictions."""
    return table.ratings is not None and bool(np.isnan(table.ratings).all())


def find_answers(
    table: Table, rows: Any, scale: Scale, options: ReadOptions, notes: list[str]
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


def count_cold(rated: Pairs, asked: Pairs, notes: list[str]) -> int:
    new_user, new_item = asked.users > rated.users.max(), asked.items > rated.items.max()
    cold_rows = int(np.count_nonzero(new_user | new_item))
    if cold_rows:
        notes.append(
            f"{cold_rows:,} of {len(asked):,} test rows are cold: {new_user.sum():,} have a new "
            f"user, {new_item.sum():,} a new item, {(new_user & new_item).sum():,} both"
        )
    return cold_rows
