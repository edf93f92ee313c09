"""Predictions that come as files: a submission to score, or another tool's member to blend."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Mask
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Layout, Pairs
from svdstack.data.repeats import pair_keys
from svdstack.data.text import as_floats
from svdstack.data.times import places_within
from svdstack.errors import InputError, counted
from svdstack.io.cells import Cells, Positions
from svdstack.io.competition import Competition
from svdstack.io.formats import shown
from svdstack.io.id_columns import match_spelling
from svdstack.io.matching import find_keys, match_rows
from svdstack.io.notes import describe
from svdstack.io.options import DEFAULT_OPTIONS, Purpose, ReadOptions
from svdstack.io.rows import ParsedRows, list_owners, read_keys, read_rows
from svdstack.io.schema import resolve
from svdstack.io.schema.events import check_has_no_events, target_event
from svdstack.io.schema.of_lists import explode_lists, items_of, places_in_keys, rows_with_items
from svdstack.io.schema.roles import ITEM_ROLES, OWNER_ROLES, UNTRAINED, Schema, TrainingInfo
from svdstack.io.submission.orders import first_rank_of
from svdstack.io.table import RawTable, TableSource, read_table
from svdstack.io.test_set import are_filler
from svdstack.metrics.evaluator import Evaluator, graded_ndcg, score_graded, score_lists
from svdstack.metrics.metric import RMSE, Metric, rmse
from svdstack.metrics.registry import auc, ndcg


@dataclass(frozen=True)
class Score:
    """A submission's score."""

    score: float
    """Under the metric that was asked for."""
    rmse: float | None
    mae: float | None
    rows: int
    """How many rows were scored, or under a list metric how many users."""
    notes: tuple[str, ...] = ()
    """How the two files were understood."""
    parts: dict[str, float] = field(default_factory=dict)
    """The score on the solution's `public` and `private` rows, and NDCG with a linear gain."""


def score_submission(
    submission: TableSource,
    solution: TableSource,
    options: ReadOptions = DEFAULT_OPTIONS,
    metric: Metric = RMSE,
) -> Score:
    """Compare two files that hold the same rows, in any layout and order."""
    if metric.submits == "list":
        options = replace(options, implicit=True)
        lists = read_table(submission, "submission", options)
        return _score_lists(lists, read_table(solution, "solution", options), options, metric)
    if options.liked_from is not None:
        raise InputError("--liked-from is for a list metric, such as --metric ndcg@10.")
    schema = explode_lists(resolve(read_table(solution, "solution", options), "solution", options))
    scored, boards = rows_by_usage(schema)
    answers = read_rows(schema if scored.all() else _with_stand_ins(schema, scored))
    table = read_table(submission, "submission", options)
    given = read_rows(resolve(table, "submission", options, TrainingInfo(names=schema.names)))
    assert answers.ratings is not None
    assert given.ratings is not None
    truth = answers.ratings[scored]
    if len(truth) > 1 and truth.min() == truth.max():
        raise InputError(
            f"Every rating in {answers.name} is {truth[0]:g}: that is filler, not "
            "answers. The submission comes first, then the solution."
        )
    predictions = given.ratings[match_rows(answers, given, ~scored)]
    evaluator = Evaluator(metric, truth)
    evaluator.check()
    _check_kind(given.name, predictions[scored], evaluator)
    parts = {n: evaluator.score(answers.ratings[r], predictions[r]) for n, r in boards.items()}
    submitted, notes = predictions[scored], (given.description, answers.description)
    errors = rmse(truth, submitted), float(np.mean(np.abs(submitted - truth)))
    return Score(evaluator.score(truth, submitted), *errors, len(truth), notes, parts)


def _with_stand_ins(solution: Schema, scored: Mask) -> Schema:
    """Give ignored rows, which may have no rating, that of a scored row, so that all parse."""
    at, columns = solution.all_of("rating")[0], [*solution.columns]
    columns[at] = columns[at].take(np.where(scored, np.arange(len(scored)), scored.argmax()))
    return replace(solution, table=replace(solution.table, columns=columns))


def _check_kind(name: str, submitted: Floats, evaluator: Evaluator) -> None:
    """Refuse predictions that the metric cannot take, such as a fraction in place of a level."""
    metric, wrong, wanted = evaluator.metric, np.zeros(len(submitted), bool), ""
    if metric.submits == "probability" and metric.function is not auc:
        wrong, wanted = (submitted < 0) | (submitted > 1), "a probability"
    elif metric.submits == "level" and evaluator.levels is not None:
        wrong, wanted = ~np.isin(submitted, evaluator.levels), "one of the levels"
        if not metric.is_binary:
            wrong &= ~np.isin(submitted % 1, evaluator.levels % 1)
    elif metric.scale == "log1p":
        wrong, wanted = submitted < 0, "0 or more"
    if wrong.any():
        raise InputError(
            f"{name} has {submitted[wrong.argmax()]:g}, and --metric {metric.name} needs {wanted}. "
            f"Give `run` or `blend` that --metric too."
        )


def read_predictions(
    source: TableSource,
    competition: Competition,
    pairs: Pairs,
    options: ReadOptions = DEFAULT_OPTIONS,
    *,
    folds: NDArray[np.integer] | None = None,
) -> Floats:
    """The file's prediction for each of `pairs`. Other rows in the file are ignored.

    `folds` is the fold of each pair. If the file has a fold column, it must group them alike.
    """
    table = read_about(source, "submission", competition, options)
    assert table.ratings is not None
    rows = rows_of_pairs(table, competition, pairs)
    if folds is not None and (given := table.whole_numbers("fold")) is not None:
        ours, theirs = (np.unique(f, return_inverse=True)[1] for f in (folds, given[rows]))
        n_groups = len(np.unique(pair_keys(ours.astype(np.int32), theirs.astype(np.int32))))
        if not n_groups == ours.max() + 1 == theirs.max() + 1:
            raise InputError(
                f"{table.name} was made on other folds than this run's, so a blend would leak. "
                "Make it again on the run's folds.csv."
            )
    return table.ratings[rows].astype(np.float32)


def read_about(
    source: TableSource,
    purpose: Purpose,
    competition: Competition,
    options: ReadOptions = DEFAULT_OPTIONS,
) -> ParsedRows:
    """Read another tool's table about the competition's pairs."""
    known = TrainingInfo.of_model(
        competition.users, competition.items, Layout(competition.column_names)
    )
    options = replace(options, ignore_times=True)
    return read_rows(resolve(read_table(source, purpose, options), purpose, options, known), known)


def rows_of_pairs(table: ParsedRows, competition: Competition, pairs: Pairs) -> Positions:
    """The table's row for each of `pairs`, which it must all hold."""
    if not {"user", "item"} <= table.ids.keys():
        raise InputError(f"{table.name} must name the user and the item of each row.")
    users, items = competition.users, competition.items
    given = pair_keys(users.encode(table.users), items.encode(table.items))
    rows = find_keys(pair_keys(pairs.users, pairs.items), given)
    if len(missing := np.flatnonzero(rows == UNKNOWN)):
        user, item = users.labels[pairs.users[missing[0]]], items.labels[pairs.items[missing[0]]]
        raise InputError(
            f"{table.name} lacks {len(missing):,} of the {len(pairs):,} rows needed. "
            f"The first is user {shown(user)}, item {shown(item)}."
        )
    return rows


def _score_lists(
    submission: RawTable, solution: RawTable, options: ReadOptions, metric: Metric
) -> Score:
    """Score a file of lists, or of scored pairs, over the users who have a positive."""
    given, answers = _resolve_both(submission, solution, options, metric.length)
    if not answers.has(*ITEM_ROLES):
        raise InputError(f"{solution.name} names users, but no items.")
    kept = np.flatnonzero(rows_by_usage(answers)[0] & rows_with_items(answers))
    truth = read_rows(replace(answers, table=answers.table.take(kept)))
    notes = [describe(given), truth.description]
    if given.has("rating") and not given.has(*ITEM_ROLES) and not answers.has_lists:
        given = _with_pairs_of(answers, given)
    if not given.has(*ITEM_ROLES):
        raise InputError(f"{submission.name} names users, but no items.")
    rows = truth.positives()
    by_row_id = given.has("id") and not given.has("user") and answers.has("id")
    owners = truth.ids["id"] if by_row_id else list_owners(truth.ids)
    known, pairs = UNTRAINED.extended(owners[rows], truth.items[rows])
    firsts = ~pd.Index(pair_keys(pairs.users, pairs.items)).duplicated()
    positives, rows = pairs.take(firsts), rows[firsts]
    if not len(positives) or are_filler(positives):
        raise InputError(
            f"{solution.name} has no answers, or the same ones for everybody. "
            "The submission comes first, then the solution."
        )
    given = _with_items_for_ranks(given, truth)
    length = None if metric.needs_groups else metric.length
    lists = _lists_in(given, answers, known.users, known.items, length)
    if length and (short := np.count_nonzero(lists[:, -1] < 0)):
        notes.append(f"{counted(short, 'list')} with fewer than {metric.length} different items")
    everyone = np.arange(len(lists), dtype=np.int32)
    scores, parts = score_lists(metric, everyone, lists, positives), {}
    if metric.needs_groups:  # A tie between a positive and a negative counts for a half.
        turned = _lists_in(given, answers, known.users, known.items, length, ties=-1)
        scores = (scores + score_lists(metric, everyone, turned, positives)) / 2
    if metric.function is ndcg and (grades := truth.grades(rows)) is not None:
        scores = score_graded(metric, everyone, lists, positives, grades)
        parts["with the grade as the gain"] = graded_ndcg(lists, positives, grades)
        notes.append(
            "An item's gain is 2^grade - 1, as on Kaggle. For hits that all count alike, give "
            "--liked-from"
        )
    first_rows = rows[np.unique(positives.users, return_index=True)[1]]
    boards = rows_by_usage(truth.schema)[1]
    parts = {name: scores[marked[first_rows]] for name, marked in boards.items()} | parts
    means = {name: float(np.nanmean(part)) for name, part in parts.items() if len(part)}
    return Score(float(np.nanmean(scores)), None, None, len(scores), tuple(notes), means)


def _with_items_for_ranks(given: Schema, truth: ParsedRows) -> Schema:
    """If the lists hold ranks, as in `7 [2,3,1]`: the solution's candidates, with those ranks."""
    if not (given.has_lists and given.has(*OWNER_ROLES)):
        return given
    listed = explode_lists(given)
    texts, lines = listed.columns[listed.all_of("item")[0]], listed.table.source_rows
    if lines is None or not len(lines) or first_rank_of(as_floats(texts.text()), lines) is None:
        return given
    if truth.items.categories.isin(texts.distinct.to_pylist()).mean() > 0.5:
        return given  # The items themselves are numbered so.
    owners, theirs = IdMap().extend(list_owners(truth.ids))
    ours = owners.encode(list_owners(read_keys(listed, with_items=False)))
    rows = find_keys(theirs.astype(np.int64), ours.astype(np.int64))
    if (rows == UNKNOWN).any() or np.count_nonzero(ours != UNKNOWN) != len(rows):
        raise InputError(
            f"{given.table.name} holds ranks. To score them, {truth.name} needs all of each "
            "group's candidates, in the order of the ranks, each with its label."
        )
    roles = {at: r for at, r in truth.schema.roles.items() if r.what in ("item", *OWNER_ROLES)}
    return replace(truth.schema, roles=roles).with_column(texts.take(rows), "rank", "submitted")


def _with_pairs_of(solution: Schema, submission: Schema) -> Schema:
    """Join a submission of row ids and scores to the solution's users and items."""
    rows = match_rows(read_rows(solution), read_rows(submission))
    roles = {at: role for at, role in solution.roles.items() if role.what not in ("rating", "rank")}
    scores = submission.columns[submission.all_of("rating")[0]].take(rows)
    return replace(solution, roles=roles).with_column(scores, "rating", "the submission")


def _resolve_both(
    submission: RawTable, solution: RawTable, options: ReadOptions, length: int
) -> tuple[Schema, Schema]:
    """Resolve the submission and the solution. Each one's ids help to split the other's lists."""
    blank = TrainingInfo(list_length=length, events=target_event(options))
    answers = resolve(solution, "solution", options, blank)
    given = resolve(submission, "submission", options, _known_from(answers, blank))
    answers = resolve(solution, "solution", options, _known_from(given, blank))
    if not blank.events:
        check_has_no_events(answers)
    if answers.has(*OWNER_ROLES):
        return given, answers
    if given.has(*OWNER_ROLES):
        raise InputError(f"{solution.name} does not say whose each answer is. Add the users' ids.")
    return given, answers.with_column(Cells(pa.array(np.arange(len(solution)))), "user", "its row")


def _known_from(schema: Schema, blank: TrainingInfo) -> TrainingInfo:
    keys = read_keys(schema, with_items=False)
    users = IdMap(list_owners(keys).categories) if keys else IdMap()
    return replace(blank, users=users, items=IdMap(items_of(schema)))


def _lists_in(
    given: Schema, answers: Schema, users: IdMap, items: IdMap, length: int | None, ties: int = 1
) -> Codes:
    """The submitted item codes, a row for each user, padded with -1. With no `length`, all.

    An item that a list repeats wastes a position. A pair that is scored twice counts once.
    """
    table, keys = given.table, read_keys(given, with_items=False)
    if keys.keys() & {"user", "id"}:
        named = users.encode(match_spelling(list_owners(keys), users, "user", table.name))
    elif len(everyone := list_owners(read_keys(answers, with_items=False)).unique()) == len(table):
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
    listed = read_rows(given, TrainingInfo(items=items))
    source_rows = listed.schema.table.source_rows
    owners = named if source_rows is None else named[source_rows]
    every_item, codes = items.extend(listed.items)
    if (ranks := listed.whole_numbers("rank")) is not None:
        rows = np.argsort(ranks, kind="stable")
    elif listed.ratings is not None:
        # Ties are broken by id, since the order of the rows may give the answers away.
        rows = np.lexsort((ties * every_item.labels.argsort().argsort()[codes], -listed.ratings))
        rows = rows[~pd.Index(pair_keys(owners, codes)[rows]).duplicated()]
    else:
        rows = np.argsort(places_in_keys(listed.schema), kind="stable")
    rows = rows[owners[rows] != UNKNOWN]
    rows = rows[np.argsort(owners[rows], kind="stable")]
    places = places_within(owners[rows])
    length = length or int(places.max(initial=0)) + 1
    rows, places = rows[places < length], places[places < length]
    lists = np.full((len(users), length), -1, np.int32)
    lists[owners[rows], places] = codes[rows]
    return lists


def rows_by_usage(solution: Schema) -> tuple[Mask, dict[str, Mask]]:
    """The rows that are scored, and those of Kaggle's public and private leaderboards."""
    if (cells := solution.cells("usage")) is None:
        return np.ones(len(solution.table), bool), {}
    words = pc.utf8_lower(cells.text())
    marked = {w: np.asarray(pc.starts_with(words, w)) for w in ("public", "private", "ignore")}
    if (scored := ~marked.pop("ignore")).any():
        return scored, {name: rows for name, rows in marked.items() if rows.any()}
    raise InputError(f"Every row of {solution.table.name} is marked as Ignored.")
