"""What is to be predicted: the pairs or the users that the test file and the sample name."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from svdstack.arrays import Floats
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Pairs, Ratings, TargetUsers
from svdstack.data.repeats import among, pair_keys
from svdstack.data.resemblance import Timing, timing_of
from svdstack.errors import InputError, counted
from svdstack.io.context import RawColumn
from svdstack.io.context_checks import why_not_in_test
from svdstack.io.formats import shown
from svdstack.io.id_columns import less_changed, reconciled
from svdstack.io.matching import (
    are_filler,
    grades_in,
    items_of,
    key_of,
    match_rows,
    positives_in,
    row_ids_of,
    rows_with_items,
)
from svdstack.io.names import meant_by, plain
from svdstack.io.options import Purpose, ReadOptions
from svdstack.io.rows import (
    Explanation,
    ParsedRows,
    check_some_are_known,
    describe,
    one_item_a_row,
    read_keys,
    read_rows,
)
from svdstack.io.schema import resolve
from svdstack.io.schema.roles import SIDES, UNUSED, AssignedRole, Schema, TrainingInfo
from svdstack.io.submission import RatingScale, RatingTemplate, plain_template, template_like
from svdstack.io.submission.lists import CANDIDATES_ADVICE, ListTemplate, lists_like, plain_lists
from svdstack.io.table import RawTable
from svdstack.io.writing import id_text


def read_test(
    test: RawTable | None,
    sample: RawTable | None,
    known: TrainingInfo,
    scale: RatingScale,
    options: ReadOptions,
    explanation: Explanation,
) -> tuple[ParsedRows, Any, RatingTemplate]:
    """The pairs to predict, their rows in the submission's order, and the template."""

    def read(table: RawTable, purpose: Purpose, own: ReadOptions) -> ParsedRows:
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


def as_submitted(rows: ParsedRows) -> tuple[pd.Categorical, pd.Categorical]:
    """Their users and their items."""
    typed = read_keys(rows.schema)
    return less_changed(typed["user"], rows.users), less_changed(typed["item"], rows.items)


def _has_a_gap(table: ParsedRows) -> bool:
    """A column that is left empty for the predictions."""
    return table.ratings is not None and bool(np.isnan(table.ratings).all())


def find_answers(
    table: ParsedRows, rows: Any, scale: RatingScale, options: ReadOptions, notes: list[str]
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
    ratings: Ratings, asked: Pairs, rows: ParsedRows, order: Any, options: ReadOptions
) -> tuple[Ratings, Pairs, dict[str, str]]:
    """Without the columns that tell the test rows nothing, and the reason for each."""
    given = {plain(name): raw.take(order) for name, raw in rows.context.items()}
    named, left_out = {*map(plain, options.context_names or ())}, {}
    for name, column in ratings.pairs.context.items():
        raw = given.get(plain(name)) or RawColumn.absent(len(asked))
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


_MANY_ANSWERS = 20


class Addressed(NamedTuple):
    users: IdMap
    """With those that only the test file has."""
    target_users: TargetUsers
    template: ListTemplate
    n_cold: int
    timing: Timing


def find_target_users(
    test_table: RawTable | None,
    sample_table: RawTable | None,
    known: TrainingInfo,
    rated: Pairs,
    options: ReadOptions,
    explanation: Explanation,
    notes: list[str],
) -> Addressed:
    """Only the answers and their grades depend on the test file's items, or on their times."""

    def resolved(table: RawTable | None, purpose: Purpose, known: TrainingInfo) -> Schema | None:
        if table is None:
            return None
        explanation.add(schema := resolve(table, purpose, options, known), describe(schema))
        notes.append(describe(schema))
        return schema

    users, items, length = known.users, known.items, known.list_length or 0
    test = resolved(test_table, "test", known)
    typed = of_test = pd.Categorical.from_codes(np.arange(len(users)), users.labels)
    if test:
        typed = _users_of(test)
        of_test = reconciled(typed, users, "user", test.table.name)
    asked = IdMap().extend(of_test)[0]
    sample = resolved(sample_table, "sample", replace(known, users=asked))
    if sample and (at := sample.at("item")) is not None and sample.table.columns[at].is_list:
        # Under a name such as `recs.item`, each item has a record of its own.
        sample = one_item_a_row(sample) if "." in sample.name_of(at) else sample
    named = _users_of_sample(sample, test, of_test, users) if sample else of_test
    # By id, so that no code depends on the order of the rows.
    users = users.extend_sorted(named.categories)
    owners, codes = pd.factorize(users.encode(named))
    if test and sample and len(lacking := np.flatnonzero(~np.isin(users.encode(of_test), codes))):
        raise InputError(
            f"{sample.table.name} has no row for {len(set(of_test[lacking])):,} of the users of "
            f"{test.table.name}. The first is {shown(of_test[lacking[0]])}."
        )
    if not (test or sample):
        notes.append(f"With no test file, all {len(users):,} users get a list")
    n_rows = np.bincount(rated.users, minlength=len(users))[codes]
    if n_cold := int(np.count_nonzero(n_rows == 0)):
        notes.append(f"{n_cold:,} of the {counted(len(codes), 'user')} to list for have no history")
    fewest = np.clip(len(items) - n_rows * (not options.allow_seen), 0, length).astype(np.int32)
    labels = pa.array(items.labels.to_numpy(object), pa.string())
    if sample:
        if test and test.table.name != sample.table.name:
            _refuse_candidates(sample, named, test, of_test, length)
        template = lists_like(sample, owners.astype(np.int32), labels, length, fewest, notes)
    else:
        firsts = np.unique(owners, return_index=True)[1]
        template = plain_lists(
            id_text(less_changed(typed, named)[firsts]), labels, length, fewest, notes
        )
    target_users, timing = TargetUsers(codes.astype(np.int32)), _timing(test, known, users, rated)
    if test and test.has("item", "user_item", "item_user"):
        target_users = _with_answers(target_users, test, replace(known, users=users), rated, notes)
    return Addressed(users, target_users, template, n_cold, timing)


def _users_of(test: Schema) -> pd.Categorical:
    if not test.has("user", "id", "user_item", "item_user"):
        advice = " If its lines are sequences to go on with, give it as another --train."
        raise test.unclear("which column holds the users", advice * test.has("item"))
    return key_of(read_keys(test, with_items=False))


def _users_of_sample(
    sample: Schema, test: Schema | None, of_test: pd.Categorical, users: IdMap
) -> pd.Categorical:
    """For each of its rows: by its own key, through the test's row ids, or by their order."""
    name, n_rows, keys = sample.table.name, len(sample.table), read_keys(sample, with_items=False)
    in_order = next((ids for ids in (of_test, of_test.unique()) if len(ids) == n_rows), None)
    if not keys:
        if in_order is None:
            raise InputError(
                f"{name} has no ids, so it needs a row for each of the "
                f"{len(of_test.categories):,} users, in order. It has {n_rows:,}."
            )
        return in_order
    key, at = key_of(keys), sample.all_of("user", "id", "user_item", "item_user")[0]
    own = reconciled(key, users, "user", name)
    is_named = meant_by(sample.name_of(at)) == "user" or "--" in sample.roles[at].why
    if ("user" in keys and is_named) or sample.roles[at].pattern:
        return own
    if test is None:
        is_guessed = sample.name_of(at) and (
            "user" not in keys or sample.roles[at].why == "its place"
        )
        if is_guessed and (users.encode(own.categories) == UNKNOWN).all():
            raise InputError(
                f"{name}: no id, such as {shown(key[0])}, is a known user. If they name the rows "
                "of a test file, give --test. If all users are new, --submission-columns user=NAME."
            )
        return own
    are_the_users = {*own.categories} == {*of_test.categories}
    for row_ids in row_ids_of(test, sample) if test.has("user") else ():
        pairs = pd.DataFrame({"id": row_ids, "user": of_test}).drop_duplicates()
        found = IdMap().extend(pairs["id"].array)[0].encode(key)
        if UNKNOWN not in found and pairs["id"].is_unique and (test.has("id") or not are_the_users):
            rows = pairs.index.to_numpy()[found]
            if are_the_users and not sample.table.header and list(of_test[rows]) != list(own):
                raise sample.unclear("whether the first column is the user or the row's id")
            return of_test[rows]
    counts = "id" in keys and sample.table.columns[at].counts_rows()
    return in_order if counts and in_order is not None and not are_the_users else own


def _refuse_candidates(
    sample: Schema, of_sample: pd.Categorical, test: Schema, of_test: pd.Categorical, length: int
) -> None:
    """A sample that gives each user their own items of the test file asks for those in order."""

    def pairs(schema: Schema, users: pd.Categorical) -> set[tuple[str, str]]:
        flat = one_item_a_row(replace(schema, table=replace(schema.table, source_rows=None)))
        rows, items = flat.table.source_rows, flat.table.columns[flat.all_of("item")[0]]
        return {*zip(users if rows is None else users[rows], items.categorical(), strict=True)}

    items = items_of(test)
    if (
        len(items) > length
        and {*items} == {*items_of(sample)}
        and pairs(sample, of_sample) == pairs(test, of_test)
    ):
        raise InputError(
            f"{sample.table.name} gives each user the items that {test.table.name} has for them, "
            f"so they are candidates to be put in order. {CANDIDATES_ADVICE}"
        )


def _timing(test: Schema | None, known: TrainingInfo, users: IdMap, rated: Pairs) -> Timing:
    """Only times that come without answers say when the lists are asked for."""
    if test is None or not test.has("time") or test.has("item", "user_item", "item_user"):
        return "unknown"
    rows = read_rows(test, known)
    asked = users.encode(key_of(rows.ids))
    return timing_of(Pairs(asked, asked, rows.times), rated)


def _with_answers(
    target_users: TargetUsers, test: Schema, known: TrainingInfo, rated: Pairs, notes: list[str]
) -> TargetUsers:
    roles = {
        at: AssignedRole(UNUSED, "") if r.what == "time" else r for at, r in test.roles.items()
    }
    test, liked_from = replace(test, roles=roles), test.options.liked_from
    test = replace(test, table=test.table.take(np.flatnonzero(rows_with_items(test))))
    rows = read_rows(test, known)
    found = Pairs(known.users.encode(key_of(rows.ids)), known.items.extend(rows.items)[1])
    kept = positives_in(rows, liked_from)
    kept = kept[np.unique(pair_keys(found.users, found.items)[kept], return_index=True)[1]]
    found = found.take(kept)
    is_rated = rows.ratings is not None and not np.isnan(rows.ratings).any()
    trained = np.sort(pair_keys(rated.users, rated.items))
    if liked_from is not None and not is_rated and not test.has_lists:
        why = "they have no ratings to say which were liked"
    elif not np.any(found.items < len(known.items)):
        why = "none of them is both a positive and a known item"
    elif are_filler(found):
        why = "every user has the same ones"
    elif len(found) >= _MANY_ANSWERS and among(pair_keys(found.users, found.items), trained).all():
        why = f"all {len(found):,} are in the training file, and so are not held out"
    else:
        return replace(target_users, answers=found, grades=grades_in(rows, kept))
    notes.append(f"The items in {test.table.name} are not scored, since {why}")
    return target_users
