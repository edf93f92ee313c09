"""Giving every column of a table its role: by the flags first, then names, then values."""

import re
from itertools import chain

import numpy as np
import pandas as pd

from svdstack.data.ids import IdMap
from svdstack.errors import InputError, did_you_mean
from svdstack.io.cells import Cells
from svdstack.io.formats import shown
from svdstack.io.formats.sniffing import LINES_ADVICE
from svdstack.io.names import is_id_name, is_index_name, is_number, meaning_of, meant_by, plain
from svdstack.io.numeric_columns import are_numbers, are_ratings
from svdstack.io.options import DEFAULT_OPTIONS, Purpose, ReadOptions, columns_flag
from svdstack.io.schema import from_values, of_lists
from svdstack.io.schema.roles import (
    GRID_ADVICE,
    PREDICTIONS,
    SIDES,
    UNUSED,
    Schema,
    TrainingInfo,
    by_names,
    by_position,
    claims_of,
    is_unnamed,
    looks_like_grid,
    named_columns,
    told_by_test,
    told_by_training,
)
from svdstack.io.table import RawTable

IMPLICIT_ADVICE = (
    "To learn from who touched what, give a list metric such as --metric map@10, or --implicit to "
    "judge given pairs. Beside real ratings it can serve as --history."
)
UNTRAINED = TrainingInfo()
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
    """`known` is what the training file says. For that file itself, `test` and `sample` speak.

    With `by_place`, ids under unknown names go by their order, as they do with no header. With
    `has_ratings`, the last column is an estimator's `y`.
    """
    schema = Schema(table, purpose, options)
    if has_ratings:
        schema.give(table.width - 1, "rating", "it is y")
    if purpose in ("user features", "item features"):
        find_key(schema, known, purpose.removesuffix(" features"))
        return schema
    if purpose == "solution" and "usage" in (names := [*map(plain, table.header or ())]):
        schema.give(names.index("usage"), "usage", "its name")
    lists = known.list_length is not None
    asks_lists = lists and purpose in ("test", *PREDICTIONS)
    unnamed = is_unnamed(table, options)
    # `V3` may be the rating in one file and the time in another.
    told = {} if unnamed else dict(told_by_training(known))
    if by_position(schema):
        told = {name: entry for name, entry in told.items() if entry[0] == "context"}
        for claim in claims_of(schema, told).get("context", ()):
            schema.give(claim.at, "context", claim.why)
        from_values.split_row_id(schema, known)
        of_lists.mark_lists(schema, known)
    elif table.stream.syntax == "blocks":
        from_values.in_blocks(schema)
    elif _is_ragged(table) and not (asks_lists and table.header):
        of_lists.user_or_sequence(schema, known)
        of_lists.mark_lists(schema, known, expected=True)
    else:
        if purpose in ("train", "any") and not unnamed:
            told |= told_by_test(schema, test, sample, lists)
        by_names(schema, told, known)
        if not table.header and purpose in ("test", "history"):
            from_values.find_index_by_ids(schema, known)
        if not asks_lists:
            _by_values(schema, known, by_place=by_place)
        elif not (unnamed and purpose in ("test", "solution") and _like(schema, known)):
            if schema.has("user_item", "item_user"):
                from_values.split_row_id(schema, known)
            of_lists.by_list_values(schema, known)
    if asks_lists and purpose in PREDICTIONS:
        of_lists.find_user_in_key(schema, known)
    _drop_what_is_not_wanted(schema)
    if purpose == "solution":
        _check_is_unweighted(schema)
    if not asks_lists:
        _check_pairs(schema)
    if purpose in ("train", "any"):
        _find_context(schema, test or sample)
    return schema


def sides_by_names_in(test: RawTable, training: Schema) -> None:
    """Where the training file does not say which id is the user, the test file's header may."""
    named, places = Schema(test, "test", training.options), [training.at(side) for side in SIDES]
    claims = claims_of(named, {})
    if None in places or training.has_lists or not claims.keys() >= {*SIDES}:
        return
    for side in SIDES:
        named.give(claims[side][0].at, side, "")
    first, named.certain = named.at("user"), False
    users, items = (IdMap(training.table.columns[at or 0].distinct.to_pandas()) for at in places)
    from_values.check_sides(named, TrainingInfo(users, items))
    if named.at("user") != first:
        for at, side in zip(places, SIDES[::-1], strict=True):
            training.give(at or 0, side, f"it holds the {side}s of {test.name}")


def _is_ragged(table: RawTable) -> bool:
    is_json = table.width == 2 and not table.header and table.columns[1].is_list
    return table.stream.syntax == "ragged" or is_json


def _like(schema: Schema, known: TrainingInfo) -> bool:
    """Whether the training file's order of columns serves."""
    if found := from_values.like_training(schema, known):
        from_values.check_sides(schema, known)
        of_lists.mark_lists(schema, known)
    return found


def _by_values(schema: Schema, known: TrainingInfo, *, by_place: bool) -> None:
    table, purpose, options = schema.table, schema.purpose, schema.options
    unnamed = is_unnamed(table, options)
    if not table.header:
        from_values.find_row_numbers(schema)
    if not schema.has(*SIDES, "user_item", "item_user", "id"):
        if _like(schema, known):
            return
        _find_row_id(schema, unnamed)
    if purpose == "any" and table.width == 2 and schema.has("user"):
        for at in schema.all_of("rating"):  # A sample calls its lists `prediction`.
            if not are_ratings(table.columns[at].examples):
                schema.give(at, "item", "the only column left")
    from_values.split_row_id(schema, known)
    if not (purpose in PREDICTIONS and (schema.has("id") or table.width == 1)):
        from_values.find_ids(schema, known, by_place=by_place or unnamed)
        from_values.check_sides(schema, known)
    if unnamed and purpose == "folds" and schema.free():
        schema.give(schema.free()[0], "fold", "its place")
    elif unnamed and not (purpose == "history" and not options.implicit):
        from_values.rating_and_time(schema)
    elif not unnamed:
        from_values.find_time(schema, by_place=by_place)
    from_values.find_rating(schema, needed=_needs_rating(schema))
    if options.implicit or table.width == 2:
        of_lists.mark_lists(schema, known)


def _find_row_id(schema: Schema, unnamed: bool) -> None:
    """A table may name its rows by one id, or by none."""
    columns, free = schema.table.columns, schema.free()
    predicts = schema.purpose in PREDICTIONS
    if predicts and schema.table.width == 1 and free and are_ratings(columns[0].examples):
        schema.give(0, "rating", "the only column")
    elif predicts and schema.has("index") and len(free) + schema.has("rating") == 1:
        schema.give(schema.all_of("index")[0], "id", "its name")
    elif schema.has("rating") and len(free) == 1:
        schema.give(free[0], "id", "the only column left")
    elif free and (unnamed or predicts):
        are_both = bool(from_values.halves_pattern(columns[free[0]].examples))
        rest = [columns[at].examples for at in free[1:]]
        if (are_both or (rest and predicts)) and len(rest) < 2 and all(map(are_numbers, rest)):
            schema.give(free[0], "id", "its place")


def _needs_rating(schema: Schema) -> bool:
    options = schema.options
    is_rated = options.needs_ratings and not options.train_ratings
    return schema.purpose in PREDICTIONS or (schema.purpose == "train" and is_rated)


def _drop_what_is_not_wanted(schema: Schema) -> None:
    options, purpose = schema.options, schema.purpose
    only_pairs = purpose == "folds" or (purpose == "history" and not options.implicit)
    times, ratings = schema.cells("time"), schema.cells("rating")
    is_filler = bool(ratings and ratings.is_constant and not any(map(is_number, ratings.examples)))
    reasons = (
        ("time", "--ignore-times", options.ignore_times),
        ("time", "empty", times is not None and times.is_blank),
        ("time", "only the pairs count", only_pairs),
        ("rating", "only the pairs count", only_pairs),
        ("rating", "--train-ratings", purpose == "train" and options.train_ratings),
        ("rating", "filler", purpose == "any" and is_filler),
        ("fold", "it is for --fold-file", purpose not in ("folds", "submission")),
    )
    for what, why, applies in reasons:
        for at in schema.all_of(what) if applies else ():
            schema.give(at, UNUSED, why)


def _check_is_unweighted(solution: Schema) -> None:
    for at in solution.free():
        name = solution.name_of(at)
        if plain(name).endswith("weight") and not solution.table.columns[at].is_constant:
            raise InputError(
                f"{solution.table.name} weighs its rows by {shown(name)}, and no metric here does. "
                f"To score them all alike, give --columns skip={name}."
            )


def _check_pairs(schema: Schema) -> None:
    table, purpose, options = schema.table, schema.purpose, schema.options
    trains, spare = purpose in ("train", "any"), schema.free()
    texts = [cells.examples for cells in table.columns[:200]] if not table.header else []
    is_grid = trains and looks_like_grid(table)
    if is_grid and table.width > 5 and 0 < len({*chain(*texts)}) <= from_values.MOST_STEPS:
        raise InputError(f"{table.name} has {table.width:,} columns of numbers. {GRID_ADVICE}")
    is_prose = table.stream.sep == " " and table.width > 2 and texts
    if is_prose and not any(map(str.isdigit, "".join(chain(*texts)))):
        raise InputError(f"{table.name} has words and no numbers: it is text, not a table.")
    if (
        schema.has_lists
        and not schema.has("rating")
        and purpose == "train"
        and not options.implicit
    ):
        raise InputError(f"{table.name} has lists of items and no ratings. {LINES_ADVICE}")
    if schema.has_lists and not schema.has("user") and purpose not in PREDICTIONS:
        for at in schema.all_of("id"):
            schema.give(at, "user", "the lists are for these")
    lacking = [] if schema.has_lists and not schema.has("user") else schema.lacking_sides()
    if purpose == "folds" and (lacking or not schema.has("fold")):
        raise InputError(f"{table.name} needs the columns user, item and fold.")
    names_rows = schema.has("id") or table.width == 1 or table.stream.syntax == "blocks"
    if lacking and not (purpose in PREDICTIONS and names_rows):
        raise schema.unclear("which columns hold the user and the item")
    if purpose in ("train", "any"):
        from_values.check_ratings_are_no_ids(schema)
    if schema.has("rating") or not _needs_rating(schema):
        return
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
        schema.give(empty[0], "rating", "the only column left")
    elif table.header and not spare:
        raise InputError(
            f"{table.name} has no column for a rating, only {shown(', '.join(table.header))}. "
            f"Is it the test file? If not, name the columns with {columns_flag(purpose)}."
        )
    else:
        advice = " If there is none, give --implicit or a list metric." * (purpose == "train")
        raise schema.unclear("which column holds the rating", advice)


def _find_context(schema: Schema, asked: RawTable | None) -> None:
    """Any other column that the test file has too, unless --context names some."""
    table, options = schema.table, schema.options
    ours, theirs = named_columns(table), named_columns(asked)
    is_as_wide = asked and asked.width >= table.width - 1 - schema.has("index")
    if asked and is_as_wide and is_unnamed(asked, options):
        theirs = ours  # It may have the same columns, which its own schema will show.
    for name in options.context_names or ():
        for one, has in ((table, ours), (asked, theirs)):
            if one and plain(name) not in has:
                close = did_you_mean(name, one.header or ())
                raise InputError(f"--context: {one.name} has no column {shown(name)}.{close}")
    for at in schema.free():
        name = schema.name_of(at)
        is_repeat = any(plain(schema.name_of(n)) == plain(name) for n in schema.all_of("context"))
        if options.context_names is not None or is_index_name(name) or is_repeat:
            continue
        if plain(name) in theirs or (options.context is True and not asked):
            schema.give(at, "context", "both files have it" if asked else "a further column")
        elif asked and not options.implicit:
            schema.give(at, UNUSED, TRAINING_ONLY)


_ROW_NUMBER_NAMES = ("position", "pos", "no", "nr", "n", "sno", "srno", "serial", "rank", "line")
_MEASURES = "(rank|ranking|popularity|price|year|^age|^count)$"


def find_key(schema: Schema, known: TrainingInfo, side: str) -> None:
    """It is the one that is named for the ids, or else the one that holds them."""
    table, other_side = schema.table, "item" if side == "user" else "user"
    # A name such as `col` says nothing about another file.
    told = {n: e for n, e in told_by_training(known).items() if (meaning_of(n) or ("", 0))[1] < 2}
    claims = claims_of(schema, told)
    numbering = [
        at
        for at, name in enumerate(table.header or ())
        if is_index_name(name)
        or (plain(name) in _ROW_NUMBER_NAMES and table.columns[at].counts_rows())
    ]
    found = _count_known_ids(schema, known, side, numbering)
    named = [claim for claim in claims.get(side, ()) if claim.doubt <= 1]
    named = [claim for claim in named if claim.doubt <= 0 or claim.at in found]
    if named:
        key, why = named[0].at, named[0].why
    else:
        key, why = _holding_ids(schema, side, found, numbering), f"it holds known {side}s"
    if not named and re.search(_MEASURES, plain(schema.name_of(key))):
        raise InputError(
            f"{table.name} has no column that is named for the {side}s, and {table.title(key)} "
            f"may match their ids by chance. Add the ids, or give --columns {side}=NAME."
        )
    if any(claim.at == key and claim.doubt < 4 for claim in claims.get(other_side, ())):
        raise InputError(
            f"{table.name} was given as --{side}-features, but its ids are {table.title(key)}. "
            f"Did you mean --{other_side}-features?"
        )
    if not table.header and table.columns[0].counts_rows():
        numbering = [0]
    for at in numbering:
        schema.give(at, "index", "it numbers the rows")
    for claim in claims.get("-", ()):
        schema.give(claim.at, "-", claim.why)
    schema.give(key, side, why)
    for at in schema.free():
        schema.give(at, "feature", f"it describes the {side}")


def _holding_ids(schema: Schema, side: str, found: dict[int, int], numbering: list[int]) -> int:
    columns = schema.table.columns
    # Row numbers match many numeric ids by chance, so they give way to any fair rival.
    numbering = [at for at in numbering if _may_be_row_numbers(columns[at])]
    best = max((n / 2 if at in numbering else n for at, n in found.items()), default=0)
    rivals = [at for at, n in found.items() if n >= 0.8 * best]
    rivals = [at for at in rivals if not re.search(_MEASURES, plain(schema.name_of(at)))] or rivals
    rivals = [at for at in rivals if at not in numbering] or rivals
    rivals = rivals or [next((at for at in range(len(columns)) if at not in numbering), 0)]
    meanings = {at: meant_by(schema.name_of(at)) for at in rivals}
    key, *others = sorted(rivals, key=lambda at: (meanings[at] != side, meanings[at] != "id"))
    if columns[key].counts_rows() and meanings[key] != side:
        for at in others:
            name = schema.name_of(at)
            is_an_id = is_id_name(name) or plain(name).endswith(("ref", "key", "code"))
            if is_an_id and columns[at].is_unique and not columns[at].counts_rows():
                raise InputError(
                    f"{schema.table.name}: cannot tell whether {schema.table.title(key)} or "
                    f"{schema.table.title(at)} holds the {side}s. Give --columns {side}=NAME."
                )
    return key


def _may_be_row_numbers(cells: Cells) -> bool:
    """An index of text or of large numbers was set on purpose."""
    return not cells.examples or any(
        t.isdecimal() and float(t) <= len(cells) for t in cells.examples
    )


def _count_known_ids(
    schema: Schema, known: TrainingInfo, side: str, numbering: list[int]
) -> dict[int, int]:
    """For each column that may be the ids. An age may match some of them by chance."""
    columns: dict[int, Cells] = dict(enumerate(schema.table.columns))
    first = next((at for at in columns if at not in numbering), 0)
    enough = min(0.9 * len(schema.table), len(columns[first].distinct))
    found = {}
    for at, cells in columns.items():
        if len(cells.distinct) >= enough and np.mean([*map(len, cells.examples), 0]) < 200:
            texts = list(pd.Index(cells.distinct.to_pandas()))
            n_found = round(known.share(side, texts) * len(texts))
            if n_found and (at <= first or 2 * n_found >= min(len(texts), len(known.ids(side)))):
                found[at] = n_found
    return found
