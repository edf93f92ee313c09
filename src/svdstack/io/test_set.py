"""What the test file and the sample ask for: pairs to predict, or users who get a list."""

from dataclasses import replace

import numpy as np
import pandas as pd

from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import Pairs, TargetUsers
from svdstack.data.repeats import pair_keys
from svdstack.data.resemblance import timing_of
from svdstack.errors import InputError, counted
from svdstack.io.cells import Positions
from svdstack.io.competition import Competition
from svdstack.io.context import find_column
from svdstack.io.context_checks import why_not_in_test
from svdstack.io.duplicates import are_among
from svdstack.io.formats import shown
from svdstack.io.id_columns import match_spelling, original_spelling
from svdstack.io.matching import match_rows, row_ids_of
from svdstack.io.names import meant_by, plain
from svdstack.io.notes import Note, notes_on
from svdstack.io.options import ReadOptions
from svdstack.io.rows import (
    ParsedRows,
    check_some_are_known,
    list_owners,
    read_keys,
    read_rows,
    read_with_notes,
)
from svdstack.io.schema import resolve
from svdstack.io.schema.of_lists import explode_lists, explode_with_rows, items_of, rows_with_items
from svdstack.io.schema.roles import (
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
from svdstack.io.training_set import TrainingSet
from svdstack.io.writing import id_text


def read_test(
    test: RawTable | None,
    sample: RawTable | None,
    known: TrainingInfo,
    scale: RatingScale,
    options: ReadOptions,
) -> tuple[ParsedRows, Positions | slice, RatingTemplate, list[Note]]:
    """The pairs to predict, their rows in the submission's order, its template, and notes."""
    parsed = [read_with_notes(test, "test", options, known)] if test else []
    sample_options = replace(options, ignore_times=True) if test else options
    if sample:
        parsed.append(read_with_notes(sample, "sample", sample_options, known))
    rows, layout, notes = parsed[0][0], parsed[-1][0], [n for _, own in parsed for n in own]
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
    users, items = (original_spelling(typed[side], rows.ids[side]) for side in SIDES)
    return users, items


def without_useless_context(
    training: TrainingSet, test: Pairs, rows: ParsedRows, order: Positions | slice
) -> tuple[TrainingSet, Pairs]:
    """Drop the columns that tell nothing about the `test` pairs, which are `rows` in `order`."""
    trained = training.ratings.pairs
    named, reasons = {*map(plain, rows.schema.options.context_names or ())}, {}
    for name, column in trained.context.items():
        raw = find_column(rows.context, name, len(rows)).take(order)
        if why := why_not_in_test(name, column, test.context[name], raw, rows.name):
            if plain(name) in named:
                raise InputError(f"--context: {shown(name)} is {why}, so it cannot help there.")
            reasons[name] = why
    trained, test = (
        replace(pairs, context={n: c for n, c in pairs.context.items() if n not in reasons})
        for pairs in (trained, test)
    )
    ratings = replace(training.ratings, pairs=trained)
    return replace(training, ratings=ratings, left_out=training.left_out | reasons), test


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
        notes += notes_on(schema)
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
    items = known.items.texts()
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
        flat, rows = explode_with_rows(schema)
        return {*zip(users[rows], flat.columns[flat.all_of("item")[0]].categorical(), strict=True)}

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


def are_filler(pairs: Pairs) -> bool:
    """Whether all users have the same items, as in a sample. `pairs` must be distinct."""
    n_users = len(np.unique(pairs.users))
    return n_users > 2 and n_users * len(np.unique(pairs.items)) == len(pairs)
