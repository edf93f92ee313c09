"""Tables that hold lists of items, or name the users who get one: their roles, and their items."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.arrays import Doubles, Mask
from svdstack.data.ids import IdMap
from svdstack.data.text import as_floats
from svdstack.errors import InputError
from svdstack.io.cells import Cells, Positions
from svdstack.io.formats import shown
from svdstack.io.id_columns import find_item_separator, split_cells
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
from svdstack.io.schema.roles import (
    ITEM_ROLES,
    OWNER_ROLES,
    UNUSED,
    AssignedRole,
    Schema,
    TrainingInfo,
)
from svdstack.io.table import RawTable

_WITH_A_SUFFIX = r"^(?P<a>.+)_(?P<b>[^_]+)$"


def find_list_mark(schema: Schema, at: int, *, expected: bool = False) -> str:
    """What separates the items in a column's cells, or "" if the cells are not lists."""
    cells = schema.columns[at]
    expected |= is_list_name(schema.name_of(at)) or meant_by(schema.name_of(at)) == "prediction"
    expected |= says_lists(given_columns(schema.options, schema.purpose))
    if cells.is_list or cells.holds_numbers:
        return ""
    length = schema.known.list_length if schema.purpose in ("sample", "submission") else None
    return find_item_separator(
        cells.examples, partial(schema.known.share, "item"), length, expected=expected
    )


def mark_lists(schema: Schema, *, expected: bool = False) -> None:
    """Record in the item column's role what separates its items, if it holds lists."""
    if len(items := schema.all_of("item")) == 1:
        mark = find_list_mark(schema, items[0], expected=expected)
        schema.roles[items[0]] = schema.roles[items[0]]._replace(mark=mark)


def user_or_sequence(schema: Schema) -> None:
    """Take each line's first id for its user, unless first ids recur among the items."""
    first, rest = schema.columns
    firsts = pd.Series(first.categorical().codes)
    is_grouped = (firsts.diff() != 0).sum() == firsts.nunique()
    items = {*rest.members.distinct.to_pylist()}
    as_items = np.mean([text in items for text in first.examples])
    if len(schema.known.users):
        is_sequence = schema.known.layout.numbered_lines
    else:
        is_sequence = not schema.table.header and not is_grouped and float(as_items) > 0.5
    is_sequence &= schema.purpose in ("train", "history", "any", "test")
    schema.assign(0, "item" if is_sequence else "user", "its place and values")
    schema.assign(1, "item", "the rest of the line")


def by_list_values(schema: Schema) -> None:
    """Assign the open roles of a test file, sample, submission or solution of a list task."""
    table = schema.table
    for at in schema.free():
        is_list = schema.columns[at].is_list or find_list_mark(schema, at)
        if is_rank_name(schema.name_of(at)) and not is_list:
            schema.assign(at, "rank", "its name")
    if table.header:
        find_time(schema)
    _find_numbered_items(schema)
    if not schema.has(*OWNER_ROLES):
        _find_owner(schema)
    if not (schema.has(*ITEM_ROLES) or _find_scored_rows(schema)):
        _find_items(schema)
    key = schema.cells("user") or schema.cells("id")
    wants_lists = schema.purpose in ("sample", "submission") and (key is None or key.is_unique)
    mark_lists(schema, expected=wants_lists)
    if schema.has("item") and not schema.has_lists and key is not None and not key.is_unique:
        _find_order(schema, key)
    elif schema.has("item") and table.header and schema.purpose != "sample":
        find_rating(schema, needed=False)
    elif not table.header and not schema.has_lists:
        rating_and_time(schema)
    if schema.purpose in ("test", "solution") and schema.has("item") and not schema.has("rating"):
        _find_relevance(schema)


def _find_scored_rows(schema: Schema) -> bool:
    """Take fractions or labels beside a row id for scores, not items. Returns whether it did."""
    rest = [*schema.all_of("rating"), *schema.free()]
    if schema.purpose not in ("submission", "solution") or not schema.has("id") or len(rest) != 1:
        return False
    texts = schema.columns[rest[0]].examples
    has_fractions = are_numbers(texts, 1) and any(re.search(r"\.\d*[1-9]|e-", t) for t in texts)
    if is_score := has_fractions or are_labels(texts) or plain(schema.name_of(rest[0])) == "rating":
        schema.assign(rest[0], "rating", "its values")
        split_row_id(schema)
    return is_score


def _find_relevance(schema: Schema) -> None:
    """Take a solution's one spare column of numbers for relevance, if its name says so."""
    if len(free := schema.free()) != 1:
        return
    texts, name = schema.columns[free[0]].examples, schema.name_of(free[0])
    if not are_numbers(texts, 1):
        return
    if is_label_name(name) or re.search("relev|qrel|gain|judg", plain(name)):
        schema.assign(free[0], "rating", "its name")
    elif schema.purpose == "solution" and any(re.fullmatch(r"0([.,]0+)?", t) for t in texts):
        raise InputError(
            f"{schema.table.name}: if the rows with 0 under {shown(name)} are no answers, give "
            f"--columns rating={name}. If all are, give --columns skip={name}."
        )


def _find_numbered_items(schema: Schema) -> None:
    """Take columns such as `item_1`, `item_2` for the positions of one list."""
    stems: dict[str, list[int]] = {}
    for at, name in enumerate(schema.table.header or ()):
        if at in schema.all_of("item") or (at not in schema.roles and re.search(r"\d", name)):
            stems.setdefault(re.sub(r"\d", "", plain(name)), []).append(at)
    items = {*schema.all_of("item")}
    places = next((found for found in stems.values() if len(found) > 1 and items <= {*found}), [])
    if schema.purpose != "test":
        for at in places:
            schema.assign(at, "item", "one of several numbered columns")


def _find_owner(schema: Schema) -> None:
    """Find whom each list is for: the column of known users, or else the first, or none."""
    columns = schema.columns
    free = [at for at in schema.free() if not columns[at].is_list]
    free = [at for at in free if not find_list_mark(schema, at) or len(free) > 1]
    shares = {at: _share_of_users([*{*columns[at].examples}], schema.known) for at in free}
    if (
        schema.purpose != "test"
        and not schema.table.header
        and len(free) == schema.known.list_length
    ):
        has_users = columns[free[0]].is_unique and shares[free[0]] == 1
        if len(schema.table) == len(schema.known.users) and not has_users:
            return
    holding = [at for at in free if shares[at] > 0.5 and not columns[at].is_constant]
    if holding and (schema.table.header or free[0] in holding or schema.purpose != "test"):
        schema.assign(holding[0], "user", "it holds known users")
    elif free and (schema.purpose == "test" or len(free) > 1 or schema.has("item", "rating")):
        schema.assign(free[0], "user", "its place")
    elif (index := schema.cells("index")) is not None:
        if not len(schema.known.users) or schema.known.share("user", index.examples) == 1:
            schema.assign(schema.all_of("index")[0], "id", "it holds known users")
    elif free and schema.table.width > 1:
        schema.assign(free[0], "user", "its place")


def _share_of_users(texts: list[str], known: TrainingInfo) -> float:
    """The share of known users, where a key such as `45_11` counts as the user 45."""
    return max(known.share("user", one) for one in (texts, halves_of(texts, _WITH_A_SUFFIX)[0]))


def _find_items(schema: Schema) -> None:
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
    lists = [at for at in rest if table.columns[at].is_list or find_list_mark(schema, at)]
    key = schema.cells("user") or schema.cells("id")
    holding = [at for at in rest if schema.known.share("item", table.columns[at].examples) > 0.5]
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
        schema.assign(at, "item", why)


def _find_order(schema: Schema, key: Cells) -> None:
    """With a row for each item, find the column that holds its score, rank or relevance."""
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
            schema.assign(at, "rating", "the only numbers left")
    else:
        find_rating(schema, needed=False)
    for at in schema.all_of("rating") if is_ordered else ():
        why = schema.roles[at].why
        if why == "its name" or (ranks := _ranks_in(table.columns[at], key)) is None:
            continue
        if ranks.equals(ranks.groupby(key.categorical().codes).cumcount()):
            schema.assign(at, "rank", "it counts each user's rows")
        elif schema.purpose == "submission" or why == "the only numbers left":
            raise schema.unclear(f"whether {table.title(at)} is a rank or a score")


def _ranks_in(cells: Cells, key: Cells) -> pd.Series | None:
    """The column as ranks from 0, if it numbers each key's rows from 0 or 1 in any order."""
    if not cells.holds_numbers:
        return None
    numbers = cells.values.to_pandas()
    ranks = numbers.groupby(key.categorical().codes).rank(method="first") - 1
    return ranks.astype("int64") if {*(numbers - ranks).unique()} in ({0}, {1}) else None


def find_user_in_key(schema: Schema) -> None:
    """Find the user in keys such as `45_11` or `45_clicks`, which add a rank or an event."""
    at = next(iter(schema.all_of("user") or schema.all_of("id")), None)
    if at is None or not schema.has("item"):
        return
    texts = schema.columns[at].examples
    pattern = halves_pattern(texts) or _WITH_A_SUFFIX
    firsts, seconds = (schema.known.share("user", half) for half in halves_of(texts, pattern))
    is_whole = schema.known.share("user", texts) > 0 or not all(re.match(pattern, t) for t in texts)
    if not is_whole and (firsts > 0.5 or (seconds > 0.5 and pattern != _WITH_A_SUFFIX)):
        half, why = "a" if firsts > 0.5 else "b", "a part of it holds known users"
    elif schema.purpose == "submission" and _has_row_per_rank(
        schema, at, pattern, schema.known.list_length
    ):
        half, why = "a", "its first part has a row for each place"
    else:
        return
    pattern = re.sub(r"\?P<(.)>", lambda group: "?P<a>" if group[1] == half else "?:", pattern)
    schema.roles[at] = AssignedRole("user", why, pattern=pattern)


def _has_row_per_rank(schema: Schema, at: int, pattern: str, length: int | None) -> bool:
    keys = schema.columns[at]
    if schema.has_lists or length == 1 or not keys.is_unique:
        return False
    counts = keys.text().to_pandas().str.extract(pattern)["a"].value_counts()
    return len(counts) > 1 and {*counts} == {length}


_MOST_PREFIXES = 10
"""The most kinds of id, such as the `movie` of `movie:31`, that a file is expected to have."""


def explode_lists(schema: Schema, n_known_users: int = 0) -> Schema:
    """The table with a row for each member of each list of items, or of an item's users.

    Lists of ratings or times beside them are expanded too. Lines that name no user are numbered,
    after the `n_known_users`.
    """
    users = schema.cells("user")
    side = "user" if users is not None and users.is_list and not schema.has_lists else "item"
    if side == "item" and not schema.has_lists:
        return schema
    table, places = schema.table, schema.all_of(side)
    mark = schema.roles[places[-1]].mark
    parts = [table.columns[at] for at in places]
    parts[-1] = split_cells(parts[-1], mark) if mark else parts[-1]
    lists = parts[0] if len(parts) == 1 else Cells.across(parts)
    labels, codes = lists.members.encoded()
    filled = np.asarray(pc.not_equal(labels, ""))[codes]
    rows, items = lists.rows[filled], lists.members.take(filled)
    if schema.purpose in ("train", "history", "any") and _are_with_values(items):
        raise table.error(
            rows[0],
            f"{shown(items[0])} is an item and a value. Give a row for each: user,item,value.",
        )

    def flat(at: int, cells: Cells) -> Cells:
        if at in places:
            return items
        if (
            mark
            and at in schema.all_of("rating", "time", "event", "context")
            and not cells.holds_numbers
        ):
            cells = min(
                cells, split_cells(cells, mark), key=lambda c: not _have_equal_lengths(c, lists)
            )
        return cells.members.take(filled) if _have_equal_lengths(cells, lists) else cells.take(rows)

    columns = [flat(at, cells) for at, cells in enumerate(table.columns)]
    roles = {at: role for at, role in schema.roles.items() if at not in places}
    roles[places[0]] = AssignedRole(side, schema.roles[places[0]].why)
    roles |= dict.fromkeys(places[1:], AssignedRole(UNUSED, "in the list"))
    header = table.header
    if not schema.has("user", "id"):  # Each line is a sequence of its own.
        first = 1 + n_known_users * (schema.purpose in ("train", "test", "history"))
        roles[len(columns)] = AssignedRole("user", "the line's number")
        columns, header = [*columns, Cells(pa.array(first + rows))], header and (*header, "")
    source_rows = rows if table.source_rows is None else table.source_rows[rows]
    return replace(schema, table=RawTable(table.stream, header, columns, source_rows), roles=roles)


def explode_with_rows(schema: Schema, n_known_users: int = 0) -> tuple[Schema, Positions]:
    """`explode_lists`, and for each of its rows the row of `schema` that it came from."""
    table = schema.table
    flat = explode_lists(replace(schema, table=replace(table, source_rows=None)), n_known_users)
    rows = np.arange(len(table)) if flat.table.source_rows is None else flat.table.source_rows
    source_rows = rows if table.source_rows is None else table.source_rows[rows]
    return replace(flat, table=replace(flat.table, source_rows=source_rows)), rows


def _are_with_values(items: Cells) -> bool:
    """Whether the items are written with a value, as in `31:4.5`."""
    found = [re.fullmatch(r"(\w+):-?[\d.]+", text) for text in {*items.examples}]
    firsts = {match[1] for match in found if match}
    return all(found) and _MOST_PREFIXES < len(firsts) < len(found)


def _have_equal_lengths(cells: Cells, lists: Cells) -> bool:
    ours, theirs = cells.lengths, lists.lengths
    return ours is not None and theirs is not None and np.array_equal(ours, theirs)


def items_of(schema: Schema) -> pd.Index:
    """Every item that a table names."""
    cells = explode_lists(schema).cells("item")
    return IdMap(() if cells is None else cells.distinct.to_pandas()).labels


def rows_with_items(schema: Schema) -> Mask:
    """Which rows name an item. A user with no answer may have a row whose item is empty."""
    if schema.has_lists or (items := schema.cells("item")) is None:
        return np.ones(len(schema.table), bool)
    return np.asarray(items.categorical() != "")


def places_in_keys(schema: Schema) -> Doubles:
    """The rank in keys such as `45_11`: the half that is not the user. It is 0 if there is none."""
    if (halves := rest_of_keys(schema)) is None:
        return np.zeros(len(schema.table))
    return np.nan_to_num(as_floats(halves.text()))


def rest_of_keys(schema: Schema) -> Cells | None:
    """The half that is not the user, if the users are in keys such as `45_11` or `45_clicks`."""
    at = schema.at("user")
    if at is None or not (pattern := schema.roles[at].pattern):
        return None
    other_half = pattern.replace("(?P<a>", "(?P<user>").replace("(?:", "(?P<rest>")
    found = pc.extract_regex(schema.columns[at].text(), other_half)
    return Cells.of(pc.struct_field(found, "rest").fill_null(""))
