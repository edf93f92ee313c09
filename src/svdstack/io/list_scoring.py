"""Scoring a file of lists, or one of scored pairs, which a list metric puts in order."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from svdstack.arrays import Codes
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Pairs
from svdstack.data.repeats import pair_keys
from svdstack.data.times import places_within
from svdstack.errors import InputError, counted
from svdstack.io.cells import Cells
from svdstack.io.formats.stream import shown
from svdstack.io.ids import reconciled
from svdstack.io.list_answers import (
    are_filler,
    grades_in,
    items_of,
    key_of,
    places_in_keys,
    positives_in,
    rows_with_items,
)
from svdstack.io.matching import match_rows, rows_by_usage
from svdstack.io.options import ReadOptions
from svdstack.io.rows import describe, read_keys, read_rows, with_column
from svdstack.io.schema.resolver import resolve
from svdstack.io.schema.roles import Known, Schema
from svdstack.io.table import Table
from svdstack.metrics.evaluator import graded_ndcg, score_graded, score_lists
from svdstack.metrics.metric import Metric
from svdstack.metrics.registry import Scores, ndcg

_ITEMS = ("item", "user_item", "item_user")
_KEYS = ("user", "id", "user_item", "item_user")


def score_list_tables(
    submission: Table, solution: Table, options: ReadOptions, metric: Metric, notes: list[str]
) -> tuple[Scores, dict[str, Scores]]:
    """The score of each user who has a positive, and by name those that are shown beside it."""
    given, answers = _resolved(submission, solution, options, metric.length)
    truth = read_rows(_rows_with_answers(answers))
    notes += [describe(given), truth.description]
    if given.has("rating") and not given.has(*_ITEMS) and not answers.has_lists:
        given = _with_pairs_of(answers, given)
    if not given.has(*_ITEMS):
        raise InputError(f"{submission.name} names users, but no items.")
    rows = positives_in(truth, options.liked_from)
    by_row_id = given.has("id") and not given.has("user") and answers.has("id")
    users, user_codes = IdMap().extend((truth.ids["id"] if by_row_id else key_of(truth.ids))[rows])
    items, item_codes = IdMap().extend(truth.items[rows])
    firsts = ~pd.Index(pair_keys(user_codes, item_codes)).duplicated()
    positives, rows = Pairs(user_codes, item_codes).take(firsts), rows[firsts]
    if not len(positives) or are_filler(positives):
        raise InputError(
            f"{solution.name} has no answers, or the same ones for everybody. "
            "The submission comes first, then the solution."
        )
    lists = _lists_in(given, answers, users, items, metric.length)
    if short := np.count_nonzero(lists[:, -1] < 0):
        notes.append(f"{counted(short, 'list')} with fewer than {metric.length} different items")
    everyone = np.arange(len(users), dtype=np.int32)
    scores, parts = score_lists(metric, everyone, lists, positives), {}
    if metric.function is ndcg and (grades := grades_in(truth, rows)) is not None:
        scores = score_graded(metric, everyone, lists, positives, grades)
        parts["with the grade as the gain"] = graded_ndcg(lists, positives, grades)
        notes.append(
            "An item's gain is 2^grade - 1, as on Kaggle. For hits that all count alike, give "
            "--liked-from"
        )
    first_rows = rows[np.unique(positives.users, return_index=True)[1]]
    boards = rows_by_usage(truth.schema)[1]
    return scores, {name: scores[marked[first_rows]] for name, marked in boards.items()} | parts


def _rows_with_answers(solution: Schema) -> Schema:
    """Without those that are marked as Ignored, or that only name a user."""
    if not solution.has(*_ITEMS):
        raise InputError(f"{solution.table.name} names users, but no items.")
    kept = rows_by_usage(solution)[0] & rows_with_items(solution)
    return replace(solution, table=solution.table.take(np.flatnonzero(kept)))


def _with_pairs_of(solution: Schema, submission: Schema) -> Schema:
    """Scores for row ids, beside the users and items that the solution has for those rows."""
    rows = match_rows(read_rows(solution), read_rows(submission))
    roles = {at: role for at, role in solution.roles.items() if role.what not in ("rating", "rank")}
    scores = submission.table.columns[submission.all_of("rating")[0]].take(rows)
    return with_column(replace(solution, roles=roles), scores, "rating", "the submission")


def _resolved(
    submission: Table, solution: Table, options: ReadOptions, length: int
) -> tuple[Schema, Schema]:
    """Each file's ids show how the other's lists are to be split."""
    answers = resolve(solution, "solution", options, Known(list_length=length))
    given = resolve(submission, "submission", options, _known_from(answers, length))
    answers = resolve(solution, "solution", options, _known_from(given, length))
    if answers.has(*_KEYS):
        return given, answers
    if given.has(*_KEYS):
        raise InputError(f"{solution.name} does not say whose each answer is. Add the users' ids.")
    return given, with_column(answers, Cells(pa.array(np.arange(len(solution)))), "user", "its row")


def _known_from(schema: Schema, length: int) -> Known:
    keys = read_keys(schema, with_items=False)
    users = IdMap(key_of(keys).categories) if keys else IdMap()
    return Known(users, IdMap(items_of(schema)), list_length=length)


def _lists_in(given: Schema, answers: Schema, users: IdMap, items: IdMap, length: int) -> Codes:
    """A row for each user. In a list a repeat wastes its place; among scored pairs it is one."""
    table, keys = given.table, read_keys(given, with_items=False)
    if keys.keys() & {"user", "id"}:
        named = users.encode(reconciled(key_of(keys), users, "user", table.name))
    elif len(everyone := key_of(read_keys(answers, with_items=False)).unique()) == len(table):
        named = users.encode(everyone)
    else:
        raise InputError(
            f"{table.name} has no ids, so it needs a row for each of the {len(everyone):,} users "
            f"of {answers.table.name}, in order. It has {len(table):,}."
        )
    if len(missing := np.setdiff1d(np.arange(len(users)), named)):
        raise InputError(
            f"{table.name} lacks {len(missing):,} of the {counted(len(users), 'user')} of "
            f"{answers.table.name}. The first is {shown(users.labels[missing[0]])}."
        )
    listed = read_rows(given, Known(items=items))
    source_rows = listed.schema.table.source_rows
    owners = named if source_rows is None else named[source_rows]
    every_item, codes = items.extend(listed.items)
    if (ranks := listed.whole_numbers("rank")) is not None:
        rows = np.argsort(ranks, kind="stable")
    elif listed.ratings is not None:
        # Ties go by id, since a file's order may follow its answers.
        rows = np.lexsort((every_item.labels.argsort().argsort()[codes], -listed.ratings))
        rows = rows[~pd.Index(pair_keys(owners, codes)[rows]).duplicated()]
    else:
        rows = np.argsort(places_in_keys(listed.schema), kind="stable")
    rows = rows[owners[rows] != UNKNOWN]
    rows = rows[np.argsort(owners[rows], kind="stable")]
    places = places_within(owners[rows])
    rows, places = rows[places < length], places[places < length]
    lists = np.full((len(users), length), -1, np.int32)
    lists[owners[rows], places] = codes[rows]
    return lists
