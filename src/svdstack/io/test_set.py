"""What the test file and the sample ask for, and how one file's rows are found in another."""

import re
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
import pyarrow as pa

from svdstack.arrays import Mask
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Pairs, TargetUsers
from svdstack.data.repeats import Keys, pair_keys
from svdstack.data.resemblance import timing_of
from svdstack.errors import InputError, counted
from svdstack.io.cells import Positions
from svdstack.io.competition import Competition
from svdstack.io.context import find_column
from svdstack.io.context_checks import why_not_in_test
from svdstack.io.duplicates import are_among
from svdstack.io.formats import shown
from svdstack.io.id_columns import match_spelling, original_spelling
from svdstack.io.names import meant_by, plain
from svdstack.io.options import Purpose, ReadOptions
from svdstack.io.rows import (
    Note,
    ParsedRows,
    check_some_are_known,
    describe,
    explain,
    list_owners,
    read_keys,
    read_rows,
)
from svdstack.io.schema import resolve
from svdstack.io.schema.of_lists import explode_lists, items_of, rows_with_items
from svdstack.io.schema.roles import (
    BOTH_IDS,
    ITEM_ROLES,
    OWNER_ROLES,
    SIDES,
    UNUSED,
    AssignedRole,
    Schema,
    TrainingInfo,
)
from svdstack.io.submission import RatingScale, RatingTemplate, plain_template, template_like
from svdstack.io.submission.lists import CANDIDATES_ADVICE, lists_like, plain_lists
from svdstack.io.table import RawTable
from svdstack.io.writing import id_text


def read_test(
    test: RawTable | None,
    sample: RawTable | None,
    known: TrainingInfo,
    scale: RatingScale,
    options: ReadOptions,
) -> tuple[ParsedRows, Positions | slice, RatingTemplate, list[Note]]:
    """The pairs to predict, their rows in the submission's order, its template, and notes."""
    parsed, notes = [], list[Note]()
    sample_options = replace(options, ignore_times=True) if test else options
    for table, purpose, own in ((test, "test", options), (sample, "sample", sample_options)):
        if table:
            schema = resolve(table, cast(Purpose, purpose), own, known)
            parsed.append(rows := read_rows(schema, known))
            notes += [rows.description, explain(schema, rows.description)]
    rows, layout = parsed[0], parsed[-1]
    if not rows.ids.keys() >= {*SIDES}:
        raise InputError(f"{rows.name} does not name users and items. Give --test as well.")
    check_some_are_known(rows, known)
    order = match_rows(layout, rows) if test and sample else slice(None)
    has_empty_ratings = rows.ratings is not None and np.isnan(rows.ratings).all()
    if sample or options.test_layout or (options.implicit and has_empty_ratings):
        return rows, order, template_like(layout, scale), notes
    return rows, order, plain_template(*as_submitted(rows), scale), notes


def as_submitted(rows: ParsedRows) -> tuple[pd.Categorical, pd.Categorical]:
    """The rows' users and items, spelt as a submission should write them."""
    typed = read_keys(rows.schema)
    return original_spelling(typed["user"], rows.users), original_spelling(
        typed["item"], rows.items
    )


def useless_in_test(
    trained: Pairs, test: Pairs, rows: ParsedRows, order: Positions | slice
) -> dict[str, str]:
    """The context columns that tell nothing about the `test` pairs, and the reason for each."""
    named, reasons = {*map(plain, rows.schema.options.context_names or ())}, {}
    for name, column in trained.context.items():
        raw = find_column(rows.context, name, len(rows)).take(order)
        if why := why_not_in_test(name, column, test.context[name], raw, rows.name):
            if plain(name) in named:
                raise InputError(f"--context: {shown(name)} is {why}, so it cannot help there.")
            reasons[name] = why
    return reasons


_MANY_ANSWERS = 20


def with_target_users(
    data: Competition,
    test_table: RawTable | None,
    sample_table: RawTable | None,
    known: TrainingInfo,
    options: ReadOptions,
    history: ParsedRows | None = None,
) -> tuple[Competition, list[Note]]:
    """Add the users who get a list, the submission's template, and any answers.

    Any items in the test file are answers, and nothing else depends on them or on their times.
    With no test file, the users are those of any test `history`.
    """
    assert data.implicit is not None
    users, length, trained = known.users, known.list_length or 0, data.ratings.pairs
    test = resolve(test_table, "test", options, known) if test_table else None
    typed = of_test = pd.Categorical.from_codes(np.arange(len(users)), users.labels)
    if test:
        typed = _users_of(test)
        of_test = match_spelling(typed, users, "user", test.table.name)
    elif history:
        typed = history.users if history.numbered_lines else _users_of(history.schema)
        of_test = match_spelling(typed, users, "user", history.name)
    tested = replace(known, users=IdMap().extend(of_test)[0])
    sample = resolve(sample_table, "sample", options, tested) if sample_table else None
    notes: list[Note] = []
    for schema in filter(None, (test, sample)):
        notes += [describe(schema), explain(schema, describe(schema))]
    if sample and (at := sample.at("item")) is not None and sample.columns[at].is_list:
        # Under a name such as `recs.item`, each item has a record of its own.
        sample = explode_lists(sample) if "." in sample.name_of(at) else sample
    named = users_of_sample(sample, test, of_test, users) if sample else of_test
    users = users.extend_sorted(named.categories)
    owners, codes = (found.astype(np.int32) for found in pd.factorize(users.encode(named)))
    if test and sample:
        if len(lacking := np.flatnonzero(~np.isin(users.encode(of_test), codes))):
            raise InputError(
                f"{sample.table.name} has no row for {len(set(of_test[lacking])):,} of the users "
                f"of {test.table.name}. The first is {shown(of_test[lacking[0]])}."
            )
        if test.table.name != sample.table.name:
            _refuse_candidates(sample, named, test, of_test, length)
    if not (test or sample or history):
        notes.append(f"With no test file, all {len(users):,} users get a list")
    n_rows = np.bincount(trained.users, minlength=len(users))[codes]
    if (n_cold := int(np.count_nonzero(n_rows == 0))) and not history:
        notes.append(f"{n_cold:,} of the {counted(len(codes), 'user')} to list for have no history")

    if history:
        asking = users.encode(match_spelling(history.users, users, "user", history.name))
        n_rows += np.bincount(asking[asking != UNKNOWN], minlength=len(users))[codes]
    n_items = len(known.items) if data.allowed is None else data.allowed.sum()
    n_allowed = n_items - n_rows * (not data.implicit.allow_seen)
    fewest = np.clip(n_allowed, 0, length).astype(np.int32)
    items = pa.array(known.items.labels.to_numpy(object), pa.string())
    if sample:
        template, template_notes = lists_like(sample, owners, items, length, fewest)
    else:
        ids = original_spelling(typed, named)[np.unique(owners, return_index=True)[1]]
        template, template_notes = plain_lists(id_text(ids), items, length, fewest)
    notes += template_notes

    targets, timing = TargetUsers(codes), data.timing
    if test and test.has(*ITEM_ROLES):
        seen = trained.take(data.implicit.seen(data.ratings.values))
        targets, answer_notes = _with_answers(targets, test, replace(known, users=users), seen)
        notes += answer_notes
    elif test and test.has("time") and not options.in_order:
        rows = read_rows(test, known)
        asking = users.encode(list_owners(rows.ids))
        timing = timing_of(Pairs(asking, asking, rows.times), trained)
    data = replace(data, users=users, target_users=targets, template=template)
    return replace(data, cold_rows=n_cold, timing=timing), notes


def _users_of(test: Schema) -> pd.Categorical:
    if not test.has(*OWNER_ROLES):
        advice = " If its lines are sequences to go on with, give it as another --train."
        raise test.unclear("which column holds the users", advice * test.has("item"))
    return list_owners(read_keys(test, with_items=False))


def users_of_sample(
    sample: Schema, test: Schema | None, of_test: pd.Categorical, users: IdMap
) -> pd.Categorical:
    """The user of each row of the sample: by its own id, by the test's row ids, or by order."""
    name, n_rows, keys = sample.table.name, len(sample.table), read_keys(sample, with_items=False)
    in_order = next((ids for ids in (of_test, of_test.unique()) if len(ids) == n_rows), None)
    if not keys:
        if in_order is None:
            raise InputError(
                f"{name} has no ids, so it needs a row for each of the "
                f"{len(of_test.categories):,} users, in order. It has {n_rows:,}."
            )
        return in_order
    key, at = list_owners(keys), sample.all_of(*OWNER_ROLES)[0]
    own = match_spelling(key, users, "user", name)
    is_named = meant_by(sample.name_of(at)) == "user" or "--" in sample.roles[at].why
    if ("user" in keys and is_named) or sample.roles[at].pattern:
        return own
    if test is None:
        is_guessed = "user" not in keys or sample.roles[at].why == "its place"
        if is_guessed and sample.name_of(at) and (users.encode(own.categories) == UNKNOWN).all():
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
    counts = "id" in keys and sample.columns[at].counts_rows()
    return in_order if counts and in_order is not None and not are_the_users else own


def _refuse_candidates(
    sample: Schema, of_sample: pd.Categorical, test: Schema, of_test: pd.Categorical, length: int
) -> None:
    """Refuse a sample that lists each user's test items, which asks for them to be re-ranked."""

    def pairs(schema: Schema, users: pd.Categorical) -> set[tuple[str, str]]:
        flat = explode_lists(replace(schema, table=replace(schema.table, source_rows=None)))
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


def _with_answers(
    target_users: TargetUsers, test: Schema, known: TrainingInfo, trained: Pairs
) -> tuple[TargetUsers, list[str]]:
    """Add the test file's items as answers, or else return a note on why they are none."""
    roles = {
        at: AssignedRole(UNUSED, "") if r.what == "time" else r for at, r in test.roles.items()
    }
    test, liked_from = replace(test, roles=roles), test.options.liked_from
    test = replace(test, table=test.table.take(np.flatnonzero(rows_with_items(test))))
    rows = read_rows(test, known)
    found = Pairs(known.users.encode(list_owners(rows.ids)), known.items.extend(rows.items)[1])
    kept = rows.positives()
    kept = kept[np.unique(pair_keys(found.users, found.items)[kept], return_index=True)[1]]
    found = found.take(kept)
    is_rated = rows.ratings is not None and not np.isnan(rows.ratings).any()
    if liked_from is not None and not is_rated and not test.has_lists:
        why = "they have no ratings to say which were liked"
    elif not np.any(found.items < len(known.items)):
        why = "none of them is both a positive and a known item"
    elif are_filler(found):
        why = "every user has the same ones"
    elif len(found) >= _MANY_ANSWERS and are_among(found, trained).all():
        why = f"all {len(found):,} are in the training file, and so are not held out"
    else:
        return replace(target_users, answers=found, grades=rows.grades(kept)), []
    return target_users, [f"The items in {test.table.name} are not scored, since {why}"]


def find_keys(wanted: Keys, given: Keys) -> Positions:
    """For each of `wanted`, its position in `given`, or UNKNOWN. Repeats are paired in order."""
    if np.array_equal(wanted, given):
        return np.arange(len(wanted))
    order = np.argsort(given, kind="stable")
    ordered = np.append(given[order], np.iinfo(np.int64).max)
    repeat = pd.Series(wanted).groupby(wanted).cumcount().to_numpy()
    at = np.minimum(np.searchsorted(ordered, wanted) + repeat, len(given))
    return np.where(ordered[at] == wanted, np.append(order, UNKNOWN)[at], UNKNOWN)


def match_rows(wanted: ParsedRows, given: ParsedRows, optional: Mask | bool = False) -> Positions:
    """For each row of `wanted`, the matching row of `given`. Both must hold the same rows.

    Rows that are marked as `optional` may be missing from `given`, and then get UNKNOWN.
    """
    if not (wanted.ids and given.ids):
        return _in_order(wanted, given)
    attempts = []
    for ours, theirs in _shared_ids(wanted, given):
        keys = np.zeros(len(wanted), np.int64), np.zeros(len(given), np.int64)
        for our_ids, their_ids in zip(ours, theirs, strict=True):
            ids, codes = IdMap().extend(our_ids)
            spelt = match_spelling(their_ids, ids, "row", given.name)
            keys = (keys[0] << 32) | codes, (keys[1] << 32) | ids.encode(spelt)
        attempts.append(find_keys(*keys))
        if attempts[-1].min() != UNKNOWN:
            break
    if not attempts:
        raise InputError(
            f"{wanted.name} and {given.name} have no ids in common to match rows by. "
            "Say what the columns hold with --submission-columns."
        )
    rows = max(attempts, key=lambda found: np.count_nonzero(found != UNKNOWN))
    if len(missing := np.flatnonzero((rows == UNKNOWN) & ~np.asarray(optional, bool))):
        first = ", ".join(f"{what} {shown(ids[missing[0]])}" for what, ids in wanted.ids.items())
        raise InputError(
            f"{given.name} lacks {len(missing):,} of the {len(wanted):,} rows of {wanted.name}. "
            f"The first is row {missing[0] + 1:,}: {first}."
        )
    if len(given) != np.count_nonzero(rows != UNKNOWN):
        raise InputError(
            f"{given.name} has {len(given):,} rows, but {wanted.name} has only {len(wanted):,}."
        )
    return rows


def _in_order(wanted: ParsedRows, given: ParsedRows) -> Positions:
    """Match rows by position, or by the other file's row numbers, when one file has no ids."""
    if len(given) != len(wanted):
        raise InputError(
            f"{given.name} has {len(given):,} rows and {wanted.name} has {len(wanted):,}. "
            "One has no ids, so they must have the same rows in the same order."
        )
    rows, ids = np.arange(len(wanted)), {**wanted.ids, **given.ids}
    if ids.keys() == {"id"} and ids["id"].categories.str.fullmatch(r"[0-9]{1,15}").all():
        numbers = ids["id"].categories.astype("int64").to_numpy()[ids["id"].codes]
        if numbers.min() <= 1 and np.array_equal(np.sort(numbers), rows + numbers.min()):
            return np.argsort(numbers) if given.ids else numbers - numbers.min()
    return rows


def _shared_ids(
    wanted: ParsedRows, given: ParsedRows
) -> list[tuple[list[pd.Categorical], list[pd.Categorical]]]:
    """The id columns by which the two tables might be matched, the surest first."""
    shared = wanted.ids.keys() & given.ids.keys()
    ways = [names for names in (("user", "item"), ("id",)) if shared.issuperset(names)]
    # A Netflix submission has no users: its rows follow the test file's within each block.
    in_blocks = any(one.schema.table.stream.syntax == "blocks" for one in (wanted, given))
    ways = ways or [("item",)] * ("item" in shared and in_blocks)
    found = [([wanted.ids[n] for n in names], [given.ids[n] for n in names]) for names in ways]
    if {"user", "item"} <= shared and not (wanted.schema.certain and given.schema.certain):
        found.append(([wanted.users, wanted.items], [given.items, given.users]))
    if "id" in wanted.ids and "user" in given.ids:
        found += [([wanted.ids["id"]], [ids]) for ids in _other_ids(given, wanted)]
    elif "id" in given.ids and "user" in wanted.ids:
        found += [([ids], [given.ids["id"]]) for ids in _other_ids(wanted, given)]
    return found


def _other_ids(rows: ParsedRows, named: ParsedRows) -> list[pd.Categorical]:
    """What in `rows` may be the row ids of `named`: a column, row numbers, or `user_item`."""
    labels, found = named.ids["id"].categories, row_ids_of(rows.schema, named.schema)
    if "id" in rows.ids and not rows.schema.has(*BOTH_IDS):
        return found
    if labels.str.fullmatch(r"\d+").all():
        numbers = np.arange(len(rows)) + (0 if "0" in labels else 1)
        return [*found, pd.Categorical(numbers.astype(str))]
    users, items = (pd.Series(rows.ids.get(side, rows.users)).astype("str") for side in SIDES)
    marks = dict.fromkeys(re.findall(r"[\W_]+", labels[0]))
    return [*found, *(pd.Categorical((users + mark + items).to_numpy()) for mark in marks)]


def row_ids_of(schema: Schema, sample: Schema) -> list[pd.Categorical]:
    """The columns that may identify a table's rows. One named like the sample's key is first."""
    keys = {plain(sample.name_of(at)) for at in sample.all_of("id", "user")}
    spare = [*schema.free(), *schema.all_of("id", "context", "index", UNUSED)]
    named = [at for at in spare if plain(schema.name_of(at)) in keys - {""}]
    unique = [at for at in spare if at not in named and schema.columns[at].is_unique]
    return [schema.columns[at].categorical() for at in named + unique]


def are_filler(pairs: Pairs) -> bool:
    """Whether all users have the same items, as in a sample. `pairs` must be distinct."""
    n_users = len(np.unique(pairs.users))
    return n_users > 2 and n_users * len(np.unique(pairs.items)) == len(pairs)
