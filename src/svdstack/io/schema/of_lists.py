"""The columns of a table that gives each user a list, or only names the users who get one."""

import re
from functools import partial

import numpy as np
import pandas as pd

from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.formats import shown
from svdstack.io.id_columns import find_mark
from svdstack.io.names import is_label_name, is_list_name, is_rank_name, meant_by, plain
from svdstack.io.numeric_columns import are_labels, are_numbers, looks_like_times
from svdstack.io.options import given_columns, says_lists
from svdstack.io.schema.from_values import (
    find_rating,
    find_time,
    halves_of,
    halves_pattern,
    rating_and_time,
    split_row_id,
)
from svdstack.io.schema.roles import AssignedRole, Schema, TrainingInfo

_WITH_A_SUFFIX = r"^(?P<a>.+)_(?P<b>[^_]+)$"


def find_list_mark(schema: Schema, known: TrainingInfo, at: int, *, expected: bool = False) -> str:
    cells = schema.table.columns[at]
    expected |= is_list_name(schema.name_of(at)) or meant_by(schema.name_of(at)) == "prediction"
    expected |= says_lists(given_columns(schema.options, schema.purpose))
    if cells.is_list or cells.holds_numbers:
        return ""
    length = known.list_length if schema.purpose in ("sample", "submission") else None
    return find_mark(cells.examples, partial(known.share, "item"), length, expected=expected)


def mark_lists(schema: Schema, known: TrainingInfo, *, expected: bool = False) -> None:
    if len(items := schema.all_of("item")) == 1:
        mark = find_list_mark(schema, known, items[0], expected=expected)
        schema.roles[items[0]] = schema.roles[items[0]]._replace(mark=mark)


def user_or_sequence(schema: Schema, known: TrainingInfo) -> None:
    """Lines of ids start with their user, unless their first ids recur as items do."""
    first, rest = schema.table.columns
    firsts = pd.Series(first.categorical().codes)
    is_grouped = (firsts.diff() != 0).sum() == firsts.nunique()
    items = {*rest.members.distinct.to_pylist()}
    as_items = np.mean([text in items for text in first.examples])
    if len(known.users):
        is_sequence = dict(known.order).keys() == {"item"}
    else:
        is_sequence = not schema.table.header and not is_grouped and float(as_items) > 0.5
    is_sequence &= schema.purpose in ("train", "history", "any", "test")
    schema.give(0, "item" if is_sequence else "user", "its place and values")
    schema.give(1, "item", "the rest of the line")


def by_list_values(schema: Schema, known: TrainingInfo) -> None:
    """Finish the roles of a test file, a sample, a submission or a solution, for a list metric."""
    table = schema.table
    for at in schema.free():
        if is_rank_name(schema.name_of(at)):
            schema.give(at, "rank", "its name")
    if table.header:
        find_time(schema)
    _find_places(schema)
    if not schema.has("user", "id", "user_item", "item_user"):
        _find_owner(schema, known)
    if not (schema.has("item", "user_item", "item_user") or _find_scored_rows(schema, known)):
        _find_items(schema, known)
    key = schema.cells("user") or schema.cells("id")
    wants_lists = schema.purpose in ("sample", "submission") and (key is None or key.is_unique)
    mark_lists(schema, known, expected=wants_lists)
    if schema.has("item") and not schema.has_lists and key is not None and not key.is_unique:
        _find_order(schema, key)
    elif schema.has("item") and table.header and schema.purpose != "sample":
        find_rating(schema, needed=False)
    elif not table.header and not schema.has_lists:
        rating_and_time(schema)
    if schema.purpose in ("test", "solution") and schema.has("item") and not schema.has("rating"):
        _find_relevance(schema)


def _find_scored_rows(schema: Schema, known: TrainingInfo) -> bool:
    """Beside a row's id, fractions and labels are no items. The id may hold the pair."""
    rest = [*schema.all_of("rating"), *schema.free()]
    if schema.purpose not in ("submission", "solution") or not schema.has("id") or len(rest) != 1:
        return False
    texts = schema.table.columns[rest[0]].examples
    has_fractions = are_numbers(texts, 1) and any(re.search(r"\.\d*[1-9]|e-", t) for t in texts)
    if is_score := has_fractions or are_labels(texts) or plain(schema.name_of(rest[0])) == "rating":
        schema.give(rest[0], "rating", "its values")
        split_row_id(schema, known)
    return is_score


def _find_relevance(schema: Schema) -> None:
    """A solution's one further number may mark rows that are no answers."""
    if len(free := schema.free()) != 1:
        return
    texts, name = schema.table.columns[free[0]].examples, schema.name_of(free[0])
    if not are_numbers(texts, 1):
        return
    if is_label_name(name) or re.search("relev|qrel|gain|judg", plain(name)):
        schema.give(free[0], "rating", "its name")
    elif schema.purpose == "solution" and any(re.fullmatch(r"0([.,]0+)?", t) for t in texts):
        raise InputError(
            f"{schema.table.name}: if the rows with 0 under {shown(name)} are no answers, give "
            f"--columns rating={name}. If all are, give --columns skip={name}."
        )


def _find_places(schema: Schema) -> None:
    """Columns such as `item_1`, `item_2` are the places of one list."""
    stems: dict[str, list[int]] = {}
    for at, name in enumerate(schema.table.header or ()):
        if at in schema.all_of("item") or (at not in schema.roles and re.search(r"\d", name)):
            stems.setdefault(re.sub(r"\d", "", plain(name)), []).append(at)
    items = {*schema.all_of("item")}
    places = next((found for found in stems.values() if len(found) > 1 and items <= {*found}), [])
    if schema.purpose != "test":
        for at in places:
            schema.give(at, "item", "one of several numbered columns")


def _find_owner(schema: Schema, known: TrainingInfo) -> None:
    """The column that holds known users, or else the first. Lists in the test's order have none."""
    columns = schema.table.columns
    free = [at for at in schema.free() if not columns[at].is_list]
    free = [at for at in free if not find_list_mark(schema, known, at) or len(free) > 1]
    shares = {at: _share_of_users([*{*columns[at].examples}], known) for at in free}
    if schema.purpose != "test" and not schema.table.header and len(free) == known.list_length:
        has_users = columns[free[0]].is_unique and shares[free[0]] == 1
        if len(schema.table) == len(known.users) and not has_users:
            return
    holding = [at for at in free if shares[at] > 0.5 and not columns[at].is_constant]
    if holding and (schema.table.header or free[0] in holding or schema.purpose != "test"):
        schema.give(holding[0], "user", "it holds known users")
    elif free and (schema.purpose == "test" or len(free) > 1 or schema.has("item", "rating")):
        schema.give(free[0], "user", "its place")
    elif (index := schema.cells("index")) is not None:
        if not len(known.users) or known.share("user", index.examples) == 1:
            schema.give(schema.all_of("index")[0], "id", "it holds known users")
    elif free and schema.table.width > 1:
        schema.give(free[0], "user", "its place")


def _share_of_users(texts: list[str], known: TrainingInfo) -> float:
    """A key such as `45_11` counts as the user 45."""
    return max(known.share("user", one) for one in (texts, halves_of(texts, _WITH_A_SUFFIX)[0]))


def _find_items(schema: Schema, known: TrainingInfo) -> None:
    table, is_test = schema.table, schema.purpose == "test"
    # A sample may leave the columns of its items empty.
    rest = [
        at
        for at, cells in enumerate(table.columns)
        if at not in schema.roles or schema.roles[at].what == "rating"
        if not cells.is_blank or (schema.name_of(at) and not is_test)
    ]
    if not rest:
        return
    lists = [at for at in rest if table.columns[at].is_list or find_list_mark(schema, known, at)]
    key = schema.cells("user") or schema.cells("id")
    holding = [at for at in rest if known.share("item", table.columns[at].examples) > 0.5]
    is_wide = len(rest) > 1 and not schema.has("rating") and (key is None or key.is_unique)
    if is_wide and schema.purpose in ("test", "solution"):
        is_wide = not table.header and len(rest) > 3
    if lists:
        found, why = lists[:1], "it holds lists"
    elif is_wide:
        found, why = rest, "a column for each place"
    elif is_test and (table.header or looks_like_times(table.columns[rest[0]].examples)):
        found = [at for at in holding if not schema.has("rating") or at != schema.at("rating")][:1]
        why = "it holds known items"
    else:
        found, why = rest[:1], "its place"
    for at in found:
        schema.give(at, "item", why)


def _find_order(schema: Schema, key: Cells) -> None:
    """With a row for each item, a further number is its score, its rank or its relevance."""
    table, is_ordered = schema.table, schema.purpose in ("sample", "submission")
    if not table.header:
        rating_and_time(schema)
    elif is_ordered and not schema.has("rating", "rank"):
        numbers = [at for at in schema.free() if are_numbers(table.columns[at].examples)]
        if schema.purpose == "sample":  # Its other numbers are to stay as they are.
            numbers = [at for at in numbers if _ranks_in(table.columns[at], key) is not None]
        if len(numbers) > 1:
            raise schema.unclear("which column puts the items in order")
        for at in numbers:
            schema.give(at, "rating", "the only numbers left")
    else:
        find_rating(schema, needed=False)
    for at in schema.all_of("rating") if is_ordered else ():
        if (
            schema.roles[at].why == "its name"
            or (ranks := _ranks_in(table.columns[at], key)) is None
        ):
            continue
        if ranks.equals(ranks.groupby(key.categorical().codes).cumcount()):
            schema.give(at, "rank", "it counts each user's rows")
        elif schema.purpose == "submission" or schema.roles[at].why == "the only numbers left":
            raise schema.unclear(f"whether {table.title(at)} is a rank or a score")


def _ranks_in(cells: Cells, key: Cells) -> pd.Series | None:
    """Counted from 0, if it numbers each key's rows from 0 or from 1, in any order."""
    if not cells.holds_numbers:
        return None
    numbers = cells.values.to_pandas()
    ranks = numbers.groupby(key.categorical().codes).rank(method="first") - 1
    return ranks.astype("int64") if {*(numbers - ranks).unique()} in ({0}, {1}) else None


def find_user_in_key(schema: Schema, known: TrainingInfo) -> None:
    """A key such as `45_11` or `45_clicks` may hold the user, with a place or a kind of list."""
    at = next(iter(schema.all_of("user") or schema.all_of("id")), None)
    if at is None or not schema.has("item"):
        return
    texts = schema.table.columns[at].examples
    pattern = halves_pattern(texts) or _WITH_A_SUFFIX
    firsts, seconds = (known.share("user", half) for half in halves_of(texts, pattern))
    is_whole = known.share("user", texts) > 0 or not all(re.match(pattern, t) for t in texts)
    if not is_whole and (firsts > 0.5 or (seconds > 0.5 and pattern != _WITH_A_SUFFIX)):
        half, why = "a" if firsts > 0.5 else "b", "a part of it holds known users"
    elif schema.purpose == "submission" and _has_places(schema, at, pattern, known.list_length):
        half, why = "a", "its first part has a row for each place"
    else:
        return
    pattern = re.sub(r"\?P<(.)>", lambda group: "?P<a>" if group[1] == half else "?:", pattern)
    schema.roles[at] = AssignedRole("user", why, pattern=pattern)


def _has_places(schema: Schema, at: int, pattern: str, length: int | None) -> bool:
    keys = schema.table.columns[at]
    if schema.has_lists or length == 1 or not keys.is_unique:
        return False
    counts = keys.text().to_pandas().str.extract(pattern)["a"].value_counts()
    return len(counts) > 1 and {*counts} == {length}
