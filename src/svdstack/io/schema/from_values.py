"""Assigning roles by what the columns hold, where neither a flag nor a name has decided."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from svdstack.data.times import DATE_START
from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.formats import shown
from svdstack.io.names import is_count_name, is_id_name, is_label_name, is_time_name, plain
from svdstack.io.numeric_columns import are_labels, are_ratings, follow_pattern, looks_like_times
from svdstack.io.options import columns_flag
from svdstack.io.schema.roles import (
    BOTH_IDS,
    MEANINGS,
    PREDICTIONS,
    SIDES,
    UNUSED,
    AssignedRole,
    Schema,
)

MOST_STEPS = 21
"""The most levels that a rating scale has. A column with more values may be ids."""
TWO_VALUES = "the only column left, with two values"
_HALVES = [
    r"^[rR](?P<a>\d+)_[cC](?P<b>\d+)$",
    *(rf"^(?P<a>[^{mark}]+)[{mark}](?P<b>[^{mark}]+)$" for mark in "_-:|"),
    r"^(?P<a>[^_\d]+_\d+)_(?P<b>[^_\d]+_\d+)$",
]


def halves_pattern(texts: Sequence[str]) -> str:
    """A pattern whose groups `a` and `b` are the halves of ids such as `7_31` and `r7_c31`."""
    for pattern in _HALVES if texts else ():
        found = [match for text in texts if (match := re.match(pattern, text))]
        if len(found) >= 0.9 * len(texts):
            # In `user_7` the first half is a prefix and not an id.
            halves = {match["a"] for match in found}
            return pattern if len(halves) > 1 or re.search(r"\d", halves.pop()) else ""
    return ""


def halves_of(texts: Sequence[str], pattern: str) -> tuple[list[str], list[str]]:
    found = [match for text in texts if (match := re.match(pattern, text))]
    return [match["a"] for match in found], [match["b"] for match in found]


def split_row_id(schema: Schema) -> None:
    """Detect a row id such as `7_31`, and which of its halves is the user."""
    at = next(iter(schema.all_of(*BOTH_IDS) or schema.all_of("id")), None)
    if at is None:
        return
    cells, role = schema.columns[at], schema.roles[at]
    pattern = "" if all(map(schema.has, SIDES)) else halves_pattern(cells.examples)
    if not pattern:
        schema.roles[at] = AssignedRole("id", role.why)
        return
    what, why = role.what, role.why
    for side in filter(schema.has, SIDES):
        own = schema.columns[schema.all_of(side)[0]].examples
        both = list(zip(cells.examples, own, strict=False))
        leads = sum(a.startswith(b) for a, b in both) >= sum(a.endswith(b) for a, b in both)
        what = "user_item" if leads == (side == "user") else "item_user"
    if what == "id" or (schema.purpose != "train" and not schema.has(*SIDES) and "--" not in why):
        halves = halves_of(cells.examples, pattern)[:: -1 if what == "item_user" else 1]
        schema.certain = what != "id"
        swapped = _are_swapped(schema, halves[0], halves[1], (at, at))
        what = "item_user" if swapped != (what == "item_user") else "user_item"
    schema.roles[at] = AssignedRole(what, why, pattern=pattern)


def in_blocks(schema: Schema) -> None:
    """Assign the roles of the Netflix Prize's layout, in which a submission's rows have no user."""
    schema.assign(0, "item", "the blocks' headings")
    is_bare = schema.table.width == 2 and schema.purpose in PREDICTIONS
    schema.assign(1, "rating" if is_bare else "user", "its place")
    rating_and_time(schema)


def find_row_numbers(schema: Schema) -> None:
    """With no header, take a first column of 0, 1, 2, ... for an index if enough others follow."""
    columns, free = schema.columns, schema.free()
    is_too_small = len(free) < 3 or len(schema.table) < 3
    if (
        schema.has("index")
        or is_too_small
        or _starts_with_groups(schema)
        or not columns[free[0]].counts_rows()
    ):
        return
    others = [at for at in free[2:] if not looks_like_times(columns[at].examples)]
    if len(others) == 1 and schema.purpose in ("test", "history"):
        third = columns[others[0]].examples
        if len(set(third)) > MOST_STEPS and not any("." in text for text in third):
            raise schema.unclear("whether the first column is the user or a row number")
    if len(others) > 1:
        schema.assign(free[0], "index", "it counts the rows")


def find_index_by_ids(schema: Schema) -> None:
    """With no header, take a first column for an index if the known users follow it."""
    first, *others = schema.columns
    if _starts_with_groups(schema):
        return
    if not (others and len(schema.known.users) and first.holds_numbers and first.is_unique):
        return
    second, *third = ([*{*cells.examples}] for cells in others[:2])
    if (
        schema.known.share("user", first.examples) < 0.5
        and schema.known.share("user", second) > 0.9
    ):
        has_items = any(
            len(ids) > MOST_STEPS and schema.known.share("item", ids) > 0.9 for ids in third
        )
        if has_items or (
            schema.known.share("item", second) < 0.5
            and schema.known.share("item", first.examples) < 0.5
        ):
            schema.assign(0, "index", "it stands before the known users")


def _starts_with_groups(schema: Schema) -> bool:
    """Whether the training file's first column is the groups' ids, which may count the rows."""
    return [what for what, _ in schema.known.order[:1]] == ["group"]


def like_training(schema: Schema) -> bool:
    """Assign the training file's columns in order, perhaps without its rating or its time."""
    columns, free = schema.columns, schema.free()
    is_told = bool(schema.options.columns and "=" not in schema.options.columns)
    order = [entry for entry in schema.known.order if entry[0] != "index"]
    order = [entry for entry in order if not (entry[0] == "event" and schema.has("event"))]
    for lacking in ((), ("rating",), ("time",), ("rating", "time"), ("rating", "time", UNUSED)):
        kept = [e for e in order if e[0] not in (*lacking, *["chosen"] * ("rating" in lacking))]
        found = {what: columns[at].examples for (what, _), at in zip(kept, free, strict=False)}
        if (
            len(kept) != len(free)
            or not ("item" in found and found.keys() & {"user", "group"})
            or ("rating" not in found and schema.purpose in PREDICTIONS)
            or ("rating" in found and looks_like_times(found["rating"]))
            or ("time" in found and "rating" in lacking and not looks_like_times(found["time"]))
        ):
            continue
        first, second = (columns[at].examples for at in free[:2])
        plainly = schema.known.share("user", first) + schema.known.share("item", second)
        gain = (
            sum(schema.known.share(side, found[side]) for side in SIDES if side in found) - plainly
        )
        is_plain = [what for what, _ in kept[:2]] == [*SIDES]
        if not (is_told or is_plain or gain > 0):
            if gain == 0 and plainly > 1.5 and len(schema.table) > MOST_STEPS:
                raise schema.unclear("whether its columns are in the training file's order")
            continue
        names = [""] * schema.table.width
        for (what, name), at in zip(kept, free, strict=True):
            schema.assign(at, what, "its place in the training file")
            names[at] = name if what == "context" else ""
        if any(names):
            schema.table = replace(schema.table, header=tuple(names))
        schema.certain = False
        return True
    return False


def find_ids(schema: Schema, *, by_place: bool) -> None:
    """Find the user and the item: by known ids, by elimination, or with `by_place` by order."""
    columns = schema.columns
    free = [at for at in schema.free() if not _is_a_time(schema, at, or_large=False)]
    if len(lacking := schema.lacking_sides()) == 2 and (by_place or len(schema.known.users)):
        if len(free) > 2 and len(schema.known.users):
            free = _likeliest_ids(schema, free)
        if len(free) >= 2:
            schema.assign(free[0], "user", "its place")
            schema.assign(free[1], "item", "its place")
            schema.certain = False
    elif len(lacking) == 1 and free:
        (side,) = lacking
        holding = [
            at
            for at in free
            if len({*columns[at].examples}) > min(MOST_STEPS, len(schema.known.ids(side)) / 2)
            and schema.known.share(side, columns[at].members.examples) > 0.5
        ]
        ways = {
            f"it holds known {side}s": holding,
            "the only other name of an id": [at for at in free if is_id_name(schema.name_of(at))],
            "the only column left": [at for at in free if not _is_count_or_label(schema, at)],
            "its place": free[: int(by_place)],
        }
        if why := next((why for why, found in ways.items() if len(found) == 1), None):
            schema.assign(ways[why][0], side, why)


def _likeliest_ids(schema: Schema, free: list[int]) -> list[int]:
    """Narrow `free` to two columns, if those hold far more known ids than the first two do."""

    def n_known(at: int) -> float:
        texts = [*{*schema.columns[at].examples}]
        return len(texts) * max(schema.known.share(side, texts) for side in SIDES)

    best = sorted(free, key=n_known)[-2:]
    is_clear = n_known(best[0]) > max(MOST_STEPS / 2, 2 * min(map(n_known, free[:2])))
    return sorted(best) if is_clear else free


def check_sides(schema: Schema) -> None:
    """Swap a user and an item that were assigned by order alone, if the known ids say so."""
    if schema.certain or not all(map(schema.has, SIDES)):
        return
    user, item = (schema.all_of(side)[0] for side in SIDES)
    texts = (schema.columns[at].members.examples for at in (user, item))
    if _are_swapped(schema, next(texts), next(texts), (user, item)):
        schema.assign(item, "user", "it holds known users")
        schema.assign(user, "item", "it holds known items")


def _are_swapped(
    schema: Schema,
    users: Sequence[str],
    items: Sequence[str],
    at: tuple[int, int],
) -> bool:
    """Whether far more ids are known with the two columns exchanged. A near miss is refused."""
    shares = schema.known.share("user", users), schema.known.share("item", items)
    new = 2 - sum(shares)
    if new <= 0.04 or schema.certain or sorted(shares) == [0, 1]:
        return False
    swapped = 2 - schema.known.share("user", items) - schema.known.share("item", users)
    is_few = len(users) < MOST_STEPS
    if is_few and schema.known.share("user", schema.known.items.labels[:1000].tolist()):
        return False
    if swapped < 0.01 or (new == 2 and swapped < 1):
        return True
    if swapped < new / 10:
        words = [schema.roles[n].what if n in schema.roles else UNUSED for n in range(max(at) + 2)]
        words[at[0]], words[at[1]] = ("item", "user") if at[0] != at[1] else ("item_user",) * 2
        listed = ",".join(word if word in MEANINGS else UNUSED for word in words).rstrip(",-")
        raise InputError(
            f"{schema.table.name}: the user and the item seem to be swapped. As read, "
            f"{new / 2:.0%} of its ids are not in the training file; swapped, {swapped / 2:.0%}. "
            f"Say which is which, such as {columns_flag(schema.purpose)} {listed}."
        )
    return False


def rating_and_time(schema: Schema) -> None:
    """Among unnamed columns, tell the rating from the time by their values."""
    columns, free = schema.columns, schema.free()
    times = [at for at in free if _is_a_time(schema, at, or_large=True)]
    numbers = [at for at in free if at not in times and are_ratings(columns[at].examples)]
    if schema.has("rating") and len(free) == 1:
        times = free
    if len(times) > 1 or len(numbers) > 1:
        raise schema.unclear("which columns hold the rating and the time")
    for what, found in (("time", times), ("rating", numbers)):
        if found and not schema.has(what):
            schema.assign(found[0], what, "its values")


def find_time(schema: Schema, *, by_place: bool = False) -> None:
    """Find the time column. A date that is fixed for each user or item is a feature instead."""
    columns, ids, options = schema.columns, schema.all_of(*SIDES), schema.options
    found = [
        at
        for at in schema.free()
        if _is_a_time(schema, at, or_large=False)
        and (is_time_name(schema.name_of(at)) or options.implicit or options.time_format)
    ]
    if schema.purpose in ("train", "any") and not options.implicit:
        found = [
            at for at in found if not any(columns[at].depends_only_on(columns[n]) for n in ids)
        ]
    if by_place and len(free := schema.free()) == 1 and _is_a_time(schema, free[0], or_large=True):
        found = free
    if len(found) == 1 and not schema.has("time"):
        schema.assign(found[0], "time", "its values")


def _is_a_time(schema: Schema, at: int, *, or_large: bool) -> bool:
    """Whether a column holds times. Large numbers need a time's name, unless `or_large`."""
    texts = schema.columns[at].members.examples
    is_named = or_large or is_time_name(schema.name_of(at))
    if follow_pattern(texts, schema.options.time_format):
        return is_named or not all(map(str.isdigit, texts))
    has_dates = any(re.match(DATE_START, text) for text in texts)
    return (is_named or has_dates) and looks_like_times(texts)


def _is_count_or_label(schema: Schema, at: int) -> bool:
    name, texts = schema.name_of(at), schema.columns[at].members.examples
    is_label = is_label_name(name) and are_labels(texts)
    return is_label or (is_count_name(name) and are_ratings(texts))


def find_rating(schema: Schema, *, needed: bool) -> None:
    """Find the rating: the only column left, or for interactions a count or a label."""
    if schema.has("rating", "event", "chosen") or not (free := schema.free()):
        return
    columns, name = schema.columns, schema.name_of(free[0])
    is_any = schema.purpose == "any" and not schema.options.implicit
    if len(free) == 1 and is_any and not is_id_name(name):
        needed = are_ratings(columns[free[0]].examples)
    if needed and len(free) == 1:
        schema.assign(free[0], "rating", "the only column left")
    if needed or not schema.options.implicit:
        return
    values = [at for at in free if _is_count_or_label(schema, at)]
    labels = [at for at in values if is_label_name(schema.name_of(at))]
    if len(labels) > 1:
        titles = " or ".join(map(schema.table.title, labels[:2]))
        raise schema.unclear(f"whether {titles} says which pairs are true")
    if labels or len(values) == 1:
        schema.assign((labels or values)[0], "rating", "its name and values")
    elif len(free) == 1 and _may_be_a_label(schema, columns[free[0]]):
        is_sure = plain(name).endswith("ed")
        if not is_sure and schema.purpose in ("train", "history", "any"):
            raise InputError(
                f"{schema.table.name}: {shown(name)} has two values. If it says which pairs are "
                f"true, give --columns rating={name}. If all are true, give --columns skip={name}."
            )
        schema.assign(free[0], "rating", "its name and values" if is_sure else TWO_VALUES)


def _may_be_a_label(schema: Schema, cells: Cells) -> bool:
    """Whether it has two values, and does not just describe the user, the item or the day."""
    if not are_labels(cells.examples) or cells.is_constant:
        return False
    name = plain(schema.name_of(schema.free()[0]))
    described = [schema.columns[at] for at in schema.all_of(*SIDES)]
    return not re.search("weekend|holiday|mobile", name) and not any(
        map(cells.depends_only_on, described)
    )


def check_ratings_are_no_ids(schema: Schema) -> None:
    """Refuse a file with no header whose "ratings" look like ids, and whose ids like ratings."""
    ratings, ids = schema.cells("rating"), schema.all_of(*SIDES)
    if schema.certain or ratings is None or not ids or not ratings.holds_numbers:
        return
    fewest = min(len({*schema.columns[at].examples}) for at in ids)
    values = np.array(ratings.examples, float)
    if fewest > 11 or len(set(values)) <= 2 * fewest + 20 or (values % 1).any():
        return
    if min(len(schema.columns[at].distinct) for at in ids) <= 11:
        raise InputError(
            f"{schema.table.name} has no header, and the column taken for the rating has far "
            f"more distinct values than an id column with {fewest}. Say what the columns hold, "
            "in order, such as --columns rating,item,user."
        )
