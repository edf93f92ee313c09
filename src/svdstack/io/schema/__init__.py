"""Giving every column of a table its role: by the flags first, then names, then values."""

from collections.abc import Mapping, Sequence
from itertools import chain

from svdstack.data.ids import IdMap
from svdstack.errors import InputError, did_you_mean
from svdstack.io.cells import Cells
from svdstack.io.formats import shown
from svdstack.io.formats.sniffing import LINES_ADVICE
from svdstack.io.names import is_id_name, is_index_name, is_number, meaning_of, meant_by, plain
from svdstack.io.numeric_columns import are_numbers, are_ratings
from svdstack.io.options import DEFAULT_OPTIONS, Purpose, ReadOptions, columns_flag
from svdstack.io.schema import events, from_values, of_lists
from svdstack.io.schema.groups import with_users_for_groups
from svdstack.io.schema.roles import (
    BOTH_IDS,
    GRID_ADVICE,
    OWNER_ROLES,
    PREDICTIONS,
    SIDES,
    UNTRAINED,
    UNUSED,
    NameHints,
    Schema,
    TrainingInfo,
    by_names,
    by_position,
    claims_of,
    hints_from_training,
    is_unnamed,
    looks_like_grid,
    named_columns,
    names_in_flags,
)
from svdstack.io.table import RawTable

IMPLICIT_ADVICE = (
    "To learn from who touched what, give a list metric such as --metric map@10, or --implicit to "
    "judge given pairs. Beside real ratings it can serve as --history."
)
TRAINING_ONLY = "only the training file has it"


def resolve(
    table: RawTable,
    purpose: Purpose,
    options: ReadOptions = DEFAULT_OPTIONS,
    known: TrainingInfo = UNTRAINED,
    *,
    test: RawTable | None = None,
    sample: RawTable | None = None,
    by_place: bool = False,
    has_ratings: bool = False,
) -> Schema:
    """Give each column of a table its role. Files, frames and arrays all come through here.

    `known` describes the training file. When `table` is that file, `test` and `sample` give hints
    instead. With `by_place`, ids under unknown names are taken in their order, as they are with no
    header. With `has_ratings`, the last column is an estimator's `y`.
    """
    schema = Schema(table, purpose, options, known)
    if has_ratings:
        schema.assign(table.width - 1, "rating", "it is y")
    if purpose == "solution" and "usage" in (names := [*map(plain, table.header or ())]):
        schema.assign(names.index("usage"), "usage", "its name")
    lists = known.list_length is not None
    is_for_lists = lists and purpose in ("test", *PREDICTIONS)
    unnamed = is_unnamed(table, options)
    # `V3` may be the rating in one file and the time in another.
    hints = {} if unnamed else hints_from_training(known)
    if by_position(schema):
        hints = {name: entry for name, entry in hints.items() if entry[0] == "context"}
        for claim in claims_of(schema, hints).get("context", ()):
            schema.assign(claim.at, "context", claim.why)
        events.find_event_column(schema)
        from_values.split_row_id(schema)
        of_lists.mark_lists(schema)
    elif table.stream.syntax == "blocks":
        from_values.in_blocks(schema)
    elif _is_ragged(table) and not (is_for_lists and table.header):
        of_lists.user_or_sequence(schema)
        of_lists.mark_lists(schema, expected=True)
    else:
        if purpose in ("train", "any") and not unnamed:
            hints |= hints_from_test(schema, test, sample, lists)
        by_names(schema, hints)
        events.find_event_column(schema)
        schema = with_users_for_groups(schema)
        if not table.header and purpose in ("test", "history"):
            from_values.find_index_by_ids(schema)
        if not is_for_lists:
            _by_values(schema, by_place=by_place)
        elif not (unnamed and purpose in ("test", "solution") and _assign_as_in_training(schema)):
            if schema.has(*BOTH_IDS):
                from_values.split_row_id(schema)
            of_lists.by_list_values(schema)
    schema = with_users_for_groups(schema)  # The training file's order may have given a group.
    if is_for_lists and purpose in PREDICTIONS:
        of_lists.find_user_in_key(schema)
        schema = schema if purpose == "solution" else events.with_lists_of_the_target(schema)
    _drop_what_is_not_wanted(schema)
    if purpose == "solution":
        _check_is_unweighted(schema)
    if not is_for_lists:
        _check_pairs(schema)
    if purpose in ("train", "any"):
        _find_context(schema, test or sample)
    return schema


def sides_by_names_in(test: RawTable, training: Schema) -> None:
    """Swap the training file's user and item if the test file's named columns say so."""
    named, places = Schema(test, "test", training.options), [training.at(side) for side in SIDES]
    claims = claims_of(named, {})
    if None in places or training.has_lists or not claims.keys() >= {*SIDES}:
        return
    for side in SIDES:
        named.assign(claims[side][0].at, side, "")
    first, named.certain = named.at("user"), False
    users, items = (IdMap(training.columns[at or 0].distinct.to_pandas()) for at in places)
    named.known = TrainingInfo(users, items)
    from_values.check_sides(named)
    if named.at("user") != first:
        for at, side in zip(places, SIDES[::-1], strict=True):
            training.assign(at or 0, side, f"it holds the {side}s of {test.name}")


def _is_ragged(table: RawTable) -> bool:
    is_json = table.width == 2 and not table.header and table.columns[1].is_list
    return table.stream.syntax == "ragged" or is_json


def _assign_as_in_training(schema: Schema) -> bool:
    """Assign the roles in the training file's order, if that fits. Returns whether it did."""
    if found := from_values.like_training(schema):
        from_values.check_sides(schema)
        of_lists.mark_lists(schema)
    return found


def _by_values(schema: Schema, *, by_place: bool) -> None:
    """Assign the roles that are still open, by what the columns hold."""
    table, purpose, options = schema.table, schema.purpose, schema.options
    unnamed = is_unnamed(table, options)
    if not table.header:
        from_values.find_row_numbers(schema)
    if not schema.has("item", *OWNER_ROLES):
        if _assign_as_in_training(schema):
            return
        _find_row_id(schema, unnamed)
    if purpose == "any" and table.width == 2 and schema.has("user"):
        for at in schema.all_of("rating"):  # A sample calls its lists `prediction`.
            if not are_ratings(table.columns[at].examples):
                schema.assign(at, "item", "the only column left")
    from_values.split_row_id(schema)
    if not (purpose in PREDICTIONS and (schema.has("id") or table.width == 1)):
        from_values.find_ids(schema, by_place=by_place or unnamed)
        from_values.check_sides(schema)
    if unnamed and purpose == "folds" and schema.free():
        schema.assign(schema.free()[0], "fold", "its place")
    elif unnamed and not (purpose == "history" and not options.implicit):
        from_values.rating_and_time(schema)
    elif not unnamed:
        from_values.find_time(schema, by_place=by_place)
    from_values.find_rating(schema, needed=_needs_rating(schema))
    if options.implicit or table.width == 2:
        of_lists.mark_lists(schema)
    groups = schema.cells("group")
    if schema.has("chosen") and not schema.has_lists and groups is not None and groups.is_unique:
        of_lists.mark_lists(schema, expected=True)


def _find_row_id(schema: Schema, unnamed: bool) -> None:
    """With no user or item column, find the column that identifies each row, if any."""
    columns, free = schema.columns, schema.free()
    predicts = schema.purpose in PREDICTIONS
    if predicts and schema.table.width == 1 and free and are_ratings(columns[0].examples):
        schema.assign(0, "rating", "the only column")
    elif predicts and schema.has("index") and len(free) + schema.has("rating") == 1:
        schema.assign(schema.all_of("index")[0], "id", "its name")
    elif schema.has("rating") and len(free) == 1:
        schema.assign(free[0], "id", "the only column left")
    elif free and (unnamed or predicts):
        are_both = bool(from_values.halves_pattern(columns[free[0]].examples))
        rest = [columns[at].examples for at in free[1:]]
        if (are_both or (rest and predicts)) and len(rest) < 2 and all(map(are_numbers, rest)):
            schema.assign(free[0], "id", "its place")


def _needs_rating(schema: Schema) -> bool:
    options = schema.options
    is_rated = options.needs_ratings and not options.train_ratings
    return schema.purpose in PREDICTIONS or (schema.purpose == "train" and is_rated)


def _drop_what_is_not_wanted(schema: Schema) -> None:
    options, purpose = schema.options, schema.purpose
    only_pairs = purpose == "folds" or (purpose == "history" and not options.implicit)
    times, ratings = schema.cells("time"), schema.cells("rating") if purpose == "any" else None
    is_filler = bool(ratings and ratings.is_constant and not any(map(is_number, ratings.examples)))
    reasons = (
        ("time", "--ignore-times", options.ignore_times),
        ("time", "empty", times is not None and times.is_blank),
        ("time", "only the pairs count", only_pairs),
        ("rating", "only the pairs count", only_pairs),
        ("rating", "only the kind of event counts", schema.has("event") and options.target_event),
        ("rating", "the chosen items are the labels", schema.has("chosen")),
        ("rating", "--train-ratings", purpose == "train" and options.train_ratings),
        ("rating", "filler", is_filler),
        ("fold", "it is for --fold-file", purpose not in ("folds", "submission")),
    )
    for what, why, applies in reasons:
        for at in schema.all_of(what) if applies else ():
            schema.assign(at, UNUSED, why)


def _check_is_unweighted(solution: Schema) -> None:
    for at in solution.free():
        name = solution.name_of(at)
        if plain(name).endswith("weight") and not solution.columns[at].is_constant:
            raise InputError(
                f"{solution.table.name} weighs its rows by {shown(name)}, and no metric here does. "
                f"To score them all alike, give --columns skip={name}."
            )


def _check_pairs(schema: Schema) -> None:
    """Refuse a table of pairs that lacks a role, or that seems to be something else."""
    table, purpose, options = schema.table, schema.purpose, schema.options
    trains = purpose in ("train", "any")
    texts = [cells.examples for cells in table.columns[:200]] if not table.header else []
    is_grid = trains and looks_like_grid(table)
    if is_grid and table.width > 5 and 0 < len({*chain(*texts)}) <= from_values.MOST_STEPS:
        raise InputError(f"{table.name} has {table.width:,} columns of numbers. {GRID_ADVICE}")
    is_prose = table.stream.sep == " " and table.width > 2 and texts
    if is_prose and not any(map(str.isdigit, "".join(chain(*texts)))):
        raise InputError(f"{table.name} has words and no numbers: it is text, not a table.")
    trains_on_ratings = purpose == "train" and not options.implicit
    if trains_on_ratings and schema.has_lists and not schema.has("rating"):
        raise InputError(f"{table.name} has lists of items and no ratings. {LINES_ADVICE}")
    if schema.has_lists and not schema.has("user") and purpose not in PREDICTIONS:
        for at in schema.all_of("id"):
            schema.assign(at, "user", "the lists are for these")
    lacking = [] if schema.has_lists and not schema.has("user") else schema.lacking_sides()
    if purpose == "folds" and (lacking or not schema.has("fold")):
        raise InputError(f"{table.name} needs the columns user, item and fold.")
    names_rows = schema.has("id") or table.width == 1 or table.stream.syntax == "blocks"
    if lacking and not (purpose in PREDICTIONS and names_rows):
        raise schema.unclear("which columns hold the user and the item")
    if trains:
        from_values.check_ratings_are_no_ids(schema)
    has_ranks = schema.known.has_candidates and schema.has("rank")
    if _needs_rating(schema) and not (schema.has("rating") or has_ranks):
        _require_rating(schema)


def _require_rating(schema: Schema) -> None:
    """Take a sample's one empty column for the rating, or else say why there is none."""
    table, purpose, options, spare = schema.table, schema.purpose, schema.options, schema.free()
    if purpose == "train" and not spare and options.implicit:
        raise InputError(f"{table.name} has no ratings, so drop --liked-from.")
    if purpose == "train" and not spare:
        raise InputError(
            f"{table.name} has pairs but no ratings ({table.stream.form}). Is it the test file? "
            "If the ratings are in a second file, give --train-ratings; if the separator is "
            f"wrong, --sep. {IMPLICIT_ADVICE}"
        )
    empty = [at for at in range(table.width) if at not in schema.roles and schema.name_of(at)]
    if purpose == "sample" and not spare and len(empty) == 1:
        schema.assign(empty[0], "rating", "the only column left")
    elif table.header and not spare:
        advice = " To score lists, give their --metric, such as map@10." * (purpose in PREDICTIONS)
        raise InputError(
            f"{table.name} has no column for a rating, only {shown(', '.join(table.header))}. "
            f"Is it the test file? If not, name the columns with {columns_flag(purpose)}.{advice}"
        )
    else:
        advice = " If there is none, give --implicit or a list metric." * (purpose == "train")
        raise schema.unclear("which column holds the rating", advice)


def _find_context(schema: Schema, tested: RawTable | None) -> None:
    """Mark as context the other columns that the test file has too, unless --context names some."""
    table, options = schema.table, schema.options
    ours, theirs = named_columns(table), named_columns(tested)
    is_as_wide = tested and tested.width >= table.width - 1 - schema.has("index")
    if tested and is_as_wide and is_unnamed(tested, options):
        theirs = ours  # It may have the same columns, which its own schema will show.
    for name in options.context_names or ():
        for one, has in ((table, ours), (tested, theirs)):
            if one and plain(name) not in has:
                close = did_you_mean(name, one.header or ())
                raise InputError(f"--context: {one.name} has no column {shown(name)}.{close}")
    for at in schema.free():
        name = schema.name_of(at)
        is_repeat = any(plain(schema.name_of(n)) == plain(name) for n in schema.all_of("context"))
        if options.context_names is not None or is_index_name(name) or is_repeat:
            continue
        if plain(name) in theirs or (options.context is True and not tested):
            schema.assign(at, "context", "both files have it" if tested else "a further column")
        elif tested and not options.implicit:
            schema.assign(at, UNUSED, TRAINING_ONLY)


_FEW_WORDS = 40


def hints_from_test(
    schema: Schema, test: RawTable | None, sample: RawTable | None, lists: bool
) -> NameHints:
    """What the test file's and the sample's headers say about the training file's columns."""
    flagged = names_in_flags(schema)
    ours = {n: cells for n, cells in named_columns(schema.table).items() if n not in flagged}
    tested, shape = named_columns(test or sample), named_columns(sample)
    ids = [plain(name) for name in schema.table.header or () if is_id_name(name)]
    hints = _ids_of_lists(ours, ids, shape or tested) if lists else _ids_among_context(ours, ids)
    if schema.options.needs_ratings and not lists and not schema.options.train_ratings:
        hints |= _target_column(ours, ids, tested, shape, has_test=test is not None)
    taken = {meaning for meaning, _ in flagged.values()}
    return {name: entry for name, entry in hints.items() if entry[0] not in taken}


def _ids_of_lists(
    ours: Mapping[str, Cells], ids: Sequence[str], shape: Mapping[str, Cells]
) -> NameHints:
    """The sample's first column names the user, and its other columns are named after the item."""
    key, *others = list(shape) or [""]
    hints = {}
    is_id = key in ids or meant_by(key) in ("user", "")
    if key in ours and is_id and meant_by(key) != "item" and not ours[key].is_unique:
        hints[key] = "user", "the lists are for these"
    stems = {name.rstrip("0123456789").removesuffix("list").removesuffix("s") for name in others}
    items = [name for name in ours if name in stems and meant_by(name) in ("item", "")]
    if len(items) == 1 and len(stems) == 1 and items != [key]:
        hints[items[0]] = "item", "the lists are named after it"
    return hints if all(len({*ours[name].examples}) > 2 for name in hints) else {}


def _ids_among_context(ours: Mapping[str, Cells], ids: Sequence[str]) -> NameHints:
    """Prefer an id such as `question_id` to a `course` that has only a few different words."""
    unclaimed = [name for name in ids if name in ours and not meaning_of(name)]
    for side in SIDES:
        claims = [name for name in ours if meant_by(name) == side]
        if len(claims) == len(unclaimed) == 1 and claims[0] not in (side, *ids):
            words, codes = ours[claims[0]], ours[unclaimed[0]]
            are_words = not any(map(str.isdigit, "".join(words.examples)))
            is_few = 3 * len(words.distinct) < min(len(codes.distinct), _FEW_WORDS)
            if are_words and is_few and not codes.is_unique:
                return {unclaimed[0]: (side, "its name, beside a column of a few words")}
    return {}


def _target_column(
    ours: Mapping[str, Cells],
    id_names: Sequence[str],
    tested: Mapping[str, Cells],
    sample: Mapping[str, Cells],
    *,
    has_test: bool,
) -> NameHints:
    """The rating is the column that the sample names, or else the one that the test file lacks."""
    meanings = {name: meaning_of(name) or ("", 0) for name in ours}
    lacked = [
        name
        for name, cells in ours.items()
        if meanings[name][0] in ("", "rating", "prediction")
        and name not in id_names
        and are_ratings(cells.examples)
    ]
    if len(in_sample := [name for name in lacked if name in sample]) > 1 and has_test:
        in_sample = [name for name in in_sample if name not in tested or tested[name].is_constant]
    if len(in_sample) == 1 and (has_test or sample[in_sample[0]].is_constant):
        return {in_sample[0]: ("rating", "the sample names it")}
    lacked = [name for name in lacked if name not in tested or tested[name].is_constant]
    # A column that is always the same in the test file may be filler, or a sparse flag.
    absent = [n for n in lacked if n not in tested or not are_ratings(tested[n].examples)]
    lacked = absent or lacked
    # A test file may hold its answers. But a rating that is fixed for each item describes it.
    named = [name for name in ours if meanings[name][0] == "rating"]
    ids = [ours[name] for name in ours if meanings[name][0] in SIDES or name in id_names]
    answers = [n for n in named if n in lacked or not any(map(ours[n].depends_only_on, ids))]
    if answers:
        lacked = [name for name in lacked if name in answers]
        surest = min(meanings[name][1] for name in answers)
        if surest == 0 and not {"target", "label", "y"} & {*lacked}:
            return {}
    if len(lacked) == 1 and ours.keys() & tested.keys():
        return {lacked[0]: ("rating", "the test file lacks it")}
    return {}
