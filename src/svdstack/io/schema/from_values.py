"""What the values say about the columns that no flag and no name has explained."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from svdstack.data.times import DATE_START
from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.formats import shown
from svdstack.io.names import (
    is_count_name,
    is_id_name,
    is_label_name,
    is_time_name,
    plain,
)
from svdstack.io.numeric_columns import are_labels, are_ratings, follow_pattern, looks_like_times
from svdstack.io.options import columns_flag
from svdstack.io.schema.roles import (
    MEANINGS,
    PREDICTIONS,
    SIDES,
    UNUSED,
    AssignedRole,
    Schema,
    TrainingInfo,
)

MOST_STEPS = 21
"""Of a rating scale."""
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


def split_row_id(schema: Schema, known: TrainingInfo) -> None:
    """One column may hold both ids. A separate user or item column shows which half is which."""
    at = next(iter(schema.all_of("user_item", "item_user") or schema.all_of("id")), None)
    if at is None:
        return
    cells, role = schema.table.columns[at], schema.roles[at]
    pattern = "" if all(map(schema.has, SIDES)) else halves_pattern(cells.examples)
    if not pattern:
        schema.roles[at] = AssignedRole("id", role.why)
        return
    what, why = role.what, role.why
    for side in filter(schema.has, SIDES):
        own = schema.table.columns[schema.all_of(side)[0]].examples
        both = list(zip(cells.examples, own, strict=False))
        leads = sum(a.startswith(b) for a, b in both) >= sum(a.endswith(b) for a, b in both)
        what = "user_item" if leads == (side == "user") else "item_user"
    if what == "id" or (schema.purpose != "train" and not schema.has(*SIDES) and "--" not in why):
        halves = halves_of(cells.examples, pattern)[:: -1 if what == "item_user" else 1]
        schema.certain = what != "id"
        swapped = _are_swapped(schema, halves[0], halves[1], known, (at, at))
        what = "item_user" if swapped != (what == "item_user") else "user_item"
    schema.roles[at] = AssignedRole(what, why, pattern=pattern)


def in_blocks(schema: Schema) -> None:
    """The Netflix Prize's layout, in which a submission's rows have no user."""
    schema.give(0, "item", "the blocks' headings")
    is_bare = schema.table.width == 2 and schema.purpose in PREDICTIONS
    schema.give(1, "rating" if is_bare else "user", "its place")
    rating_and_time(schema)


def find_row_numbers(schema: Schema) -> None:
    """With no header, a first column that counts is an index, unless each user has one row."""
    columns, free = schema.table.columns, schema.free()
    if (
        schema.has("index")
        or len(free) < 3
        or len(schema.table) < 3
        or not columns[free[0]].counts_rows()
    ):
        return
    others = [at for at in free[2:] if not looks_like_times(columns[at].examples)]
    if len(others) == 1 and schema.purpose in ("test", "history"):
        third = columns[others[0]].examples
        if len(set(third)) > MOST_STEPS and not any("." in text for text in third):
            raise schema.unclear("whether the first column is the user or a row number")
    if len(others) > 1:
        schema.give(free[0], "index", "it counts the rows")


def find_index_by_ids(schema: Schema, known: TrainingInfo) -> None:
    """With no header, pandas' index is a column of unknown numbers before the known users."""
    first, *others = schema.table.columns
    if not (others and len(known.users) and first.holds_numbers and first.is_unique):
        return
    second, *third = ([*{*cells.examples}] for cells in others[:2])
    if known.share("user", first.examples) < 0.5 and known.share("user", second) > 0.9:
        has_items = any(len(ids) > MOST_STEPS and known.share("item", ids) > 0.9 for ids in third)
        if has_items or (
            known.share("item", second) < 0.5 and known.share("item", first.examples) < 0.5
        ):
            schema.give(0, "index", "it stands before the known users")


def like_training(schema: Schema, known: TrainingInfo) -> bool:
    """With no names of its own, a table may have the training file's columns, or all but some."""
    columns, free = schema.table.columns, schema.free()
    is_told = bool(schema.options.columns and "=" not in schema.options.columns)
    order = [entry for entry in known.order if entry[0] != "index"]
    for lacking in ((), ("rating",), ("time",), ("rating", "time"), ("rating", "time", UNUSED)):
        kept = [entry for entry in order if entry[0] not in lacking]
        found = {what: columns[at].examples for (what, _), at in zip(kept, free, strict=False)}
        if (
            len(kept) != len(free)
            or not found.keys() >= {*SIDES}
            or ("rating" not in found and schema.purpose in PREDICTIONS)
            or ("rating" in found and looks_like_times(found["rating"]))
            or ("time" in found and "rating" in lacking and not looks_like_times(found["time"]))
        ):
            continue
        first, second = (columns[at].examples for at in free[:2])
        plainly = known.share("user", first) + known.share("item", second)
        gain = sum(known.share(side, found[side]) for side in SIDES) - plainly
        is_plain = [what for what, _ in kept[:2]] == [*SIDES]
        if not (is_told or is_plain or gain > 0):
            if gain == 0 and plainly > 1.5 and len(schema.table) > MOST_STEPS:
                raise schema.unclear("whether its columns are in the training file's order")
            continue
        names = [""] * schema.table.width
        for (what, name), at in zip(kept, free, strict=True):
            schema.give(at, what, "its place in the training file")
            names[at] = name if what == "context" else ""
        if any(names):
            schema.table = replace(schema.table, header=tuple(names))
        schema.certain = False
        return True
    return False


def find_ids(schema: Schema, known: TrainingInfo, *, by_place: bool) -> None:
    """A column is the user if it holds known users. Else by elimination, or `by_place`."""
    columns = schema.table.columns
    free = [at for at in schema.free() if not _is_a_time(schema, at, or_large=False)]
    if len(lacking := schema.lacking_sides()) == 2 and (by_place or len(known.users)):
        if len(free) > 2 and len(known.users):
            free = _likeliest_ids(schema, free, known)
        if len(free) >= 2:
            schema.give(free[0], "user", "its place")
            schema.give(free[1], "item", "its place")
            schema.certain = False
    elif len(lacking) == 1 and free:
        (side,) = lacking
        holding = [
            at
            for at in free
            if len({*columns[at].examples}) > min(MOST_STEPS, len(known.ids(side)) / 2)
            and known.share(side, columns[at].members.examples) > 0.5
        ]
        ways = {
            f"it holds known {side}s": holding,
            "the only other name of an id": [at for at in free if is_id_name(schema.name_of(at))],
            "the only column left": [at for at in free if not _is_a_value(schema, at)],
            "its place": free[: int(by_place)],
        }
        if why := next((why for why, found in ways.items() if len(found) == 1), None):
            schema.give(ways[why][0], side, why)


def _likeliest_ids(schema: Schema, free: list[int], known: TrainingInfo) -> list[int]:
    """The first two, unless two others hold far more known ids. Stars are ids only by chance."""

    def n_known(at: int) -> float:
        texts = [*{*schema.table.columns[at].examples}]
        return len(texts) * max(known.share(side, texts) for side in SIDES)

    best = sorted(free, key=n_known)[-2:]
    is_clear = n_known(best[0]) > max(MOST_STEPS / 2, 2 * min(map(n_known, free[:2])))
    return sorted(best) if is_clear else free


def check_sides(schema: Schema, known: TrainingInfo) -> None:
    """Where only their order said which id is the user, known ids may say otherwise."""
    if schema.certain or not all(map(schema.has, SIDES)):
        return
    user, item = (schema.all_of(side)[0] for side in SIDES)
    texts = (schema.table.columns[at].members.examples for at in (user, item))
    if _are_swapped(schema, next(texts), next(texts), known, (user, item)):
        schema.give(item, "user", "it holds known users")
        schema.give(user, "item", "it holds known items")


def _are_swapped(
    schema: Schema,
    users: Sequence[str],
    items: Sequence[str],
    known: TrainingInfo,
    at: tuple[int, int],
) -> bool:
    """Ids may be numbered alike, so a few rows prove nothing, and nor do users who are all new."""
    shares = known.share("user", users), known.share("item", items)
    new = 2 - sum(shares)
    if new <= 0.04 or schema.certain or sorted(shares) == [0, 1]:
        return False
    swapped = 2 - known.share("user", items) - known.share("item", users)
    is_few = len(users) < MOST_STEPS
    if is_few and known.share("user", known.items.labels[:1000].tolist()):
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
    """In columns with no names, the two are told apart by their looks."""
    columns, free = schema.table.columns, schema.free()
    times = [at for at in free if _is_a_time(schema, at, or_large=True)]
    numbers = [at for at in free if at not in times and are_ratings(columns[at].examples)]
    if schema.has("rating") and len(free) == 1:
        times = free
    if len(times) > 1 or len(numbers) > 1:
        raise schema.unclear("which columns hold the rating and the time")
    for what, found in (("time", times), ("rating", numbers)):
        if found and not schema.has(what):
            schema.give(found[0], what, "its values")


def find_time(schema: Schema, *, by_place: bool = False) -> None:
    """A date that is fixed for each user or item describes that, and is no time."""
    columns, ids, options = schema.table.columns, schema.all_of(*SIDES), schema.options
    found = [
        at
        for at in schema.free()
        if _is_a_time(schema, at, or_large=False)
        and (is_time_name(schema.name_of(at)) or options.implicit or options.time_format)
    ]
    if schema.purpose in ("train", "any") and not options.implicit:
        found = [at for at in found if not any(columns[at].follows(columns[n]) for n in ids)]
    if by_place and len(free := schema.free()) == 1 and _is_a_time(schema, free[0], or_large=True):
        found = free
    if len(found) == 1 and not schema.has("time"):
        schema.give(found[0], "time", "its values")


def _is_a_time(schema: Schema, at: int, *, or_large: bool) -> bool:
    """A large number may as well be an id."""
    texts = schema.table.columns[at].members.examples
    is_named = or_large or is_time_name(schema.name_of(at))
    if follow_pattern(texts, schema.options.time_format):
        return is_named or not all(map(str.isdigit, texts))
    return looks_like_times(texts) and (
        is_named or any(re.match(DATE_START, text) for text in texts)
    )


def _is_a_value(schema: Schema, at: int) -> bool:
    """Of an interaction: a count or a label."""
    name, texts = schema.name_of(at), schema.table.columns[at].members.examples
    is_label = is_label_name(name) and are_labels(texts)
    return is_label or (is_count_name(name) and are_ratings(texts))


def find_rating(schema: Schema, *, needed: bool) -> None:
    """The only column left, or for interactions a count or a label. A price is neither."""
    if schema.has("rating") or not (free := schema.free()):
        return
    columns, name = schema.table.columns, schema.name_of(free[0])
    is_any = schema.purpose == "any" and not schema.options.implicit
    if len(free) == 1 and is_any and not is_id_name(name):
        needed = are_ratings(columns[free[0]].examples)
    if needed and len(free) == 1:
        schema.give(free[0], "rating", "the only column left")
    if needed or not schema.options.implicit:
        return
    values = [at for at in free if _is_a_value(schema, at)]
    labels = [at for at in values if is_label_name(schema.name_of(at))]
    if len(labels) > 1:
        titles = " or ".join(map(schema.table.title, labels[:2]))
        raise schema.unclear(f"whether {titles} says which pairs are true")
    if labels or len(values) == 1:
        schema.give((labels or values)[0], "rating", "its name and values")
    elif len(free) == 1 and _may_be_a_label(schema, columns[free[0]]):
        is_sure = plain(name).endswith("ed")
        if not is_sure and schema.purpose in ("train", "history", "any"):
            raise InputError(
                f"{schema.table.name}: {shown(name)} has two values. If it says which pairs are "
                f"true, give --columns rating={name}. If all are true, give --columns skip={name}."
            )
        schema.give(free[0], "rating", "its name and values" if is_sure else TWO_VALUES)


def _may_be_a_label(schema: Schema, cells: Cells) -> bool:
    """It is none if it describes the user, the item or the day."""
    if not are_labels(cells.examples) or cells.is_constant:
        return False
    name = plain(schema.name_of(schema.free()[0]))
    described = [schema.table.columns[at] for at in schema.all_of(*SIDES)]
    return not re.search("weekend|holiday|mobile", name) and not any(map(cells.follows, described))


def check_ratings_are_no_ids(schema: Schema) -> None:
    """Refuse a file with no header whose "ratings" look like ids, and whose ids like ratings."""
    ratings, ids = schema.cells("rating"), schema.all_of(*SIDES)
    if schema.certain or ratings is None or not ids or not ratings.holds_numbers:
        return
    fewest = min(len({*schema.table.columns[at].examples}) for at in ids)
    values = np.array(ratings.examples, float)
    if fewest > 11 or len(set(values)) <= 2 * fewest + 20 or (values % 1).any():
        return
    if min(len(schema.table.columns[at].distinct) for at in ids) <= 11:
        raise InputError(
            f"{schema.table.name} has no header, and the column taken for the rating has far "
            f"more distinct values than an id column with {fewest}. Say what the columns hold, "
            "in order, such as --columns rating,item,user."
        )
