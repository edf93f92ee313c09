"""Which column of a sheet holds what: from the flags, the header, or else the values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from svdstack.errors import InputError
from svdstack.features.arrays import Layout
from svdstack.io.column_flags import (
    MEANINGS,
    SUBMISSION_ROLES,
    Found,
    by_position,
    check_names_exist,
    given_names,
    listed_meanings,
    positions_of,
)
from svdstack.io.formats.grid import GRID_ADVICE, looks_like_grid
from svdstack.io.formats.lines import LINES_ADVICE
from svdstack.io.formats.sheet import Sheet, shown
from svdstack.io.names import is_id_name, is_index_name, is_number, meaning_of, plain
from svdstack.io.options import ReadOptions, Role, columns_flag, given_columns
from svdstack.io.rating_column import are_truths
from svdstack.io.times import looks_like_times, may_be_times
from svdstack.io.values import compound_pattern

IMPLICIT_ADVICE = (
    "To learn from who touched what, give a list metric such as --metric map@10, or --implicit to "
    "judge given pairs. Beside real ratings it can serve as --history."
)
_MOST_STEPS = 21


@dataclass(frozen=True)
class Columns:
    at: Mapping[str, int]
    """The position of each of MEANINGS that the sheet has."""
    certain: bool
    """Whether a header or a flag, and not just their order, says which id is the user."""
    compound: tuple[int, str] | None = None
    """The column that holds both ids, and the pattern that splits it."""
    item_first: bool = False
    context: Mapping[str, int] = field(default_factory=dict)
    """The position of each further column that is wanted, by its name in the header."""
    skipped: frozenset[int] = frozenset()
    """Columns that must not become context: the user said so, or they have a meaning."""

    def spare_names(self, sheet: Sheet) -> list[str]:
        """The plain names of the columns that could be context."""
        taken = {*self.at.values(), *self.skipped}
        header = enumerate(sheet.header or ())
        return [plain(name) for at, name in header if at not in taken and not is_index_name(name)]

    @property
    def words(self) -> dict[int, str]:
        """What each used column holds, from left to right, as `--columns` would say it."""
        words = {at: what for what, at in sorted(self.at.items(), key=lambda entry: entry[1])}
        if self.compound:
            words[self.compound[0]] = "item_user" if self.item_first else "user_item"
        return words


def find_columns(
    sheet: Sheet, role: Role, options: ReadOptions, known_names: Mapping[str, str]
) -> Columns:
    """`known_names` gives the meaning of each name in the training file's header."""
    own = given_columns(options, role)
    is_rated = role == "train" and options.needs_ratings and not options.train_ratings
    needs_rating = role in SUBMISSION_ROLES or is_rated
    names = {**known_names, **given_names(options.columns, "--columns")}
    names |= given_names(own, columns_flag(role))
    certain = True
    if own and "=" not in own:
        found = by_position(sheet, own, columns_flag(role))
    elif sheet.in_blocks:
        found = _in_blocks(sheet, role)
    else:
        check_names_exist(sheet, own, role)
        found = _by_name(sheet, role, names, needs_rating) if sheet.header else {}
        if not found.keys() & {"user", "item", "user_item", "item_user", "id"}:
            like_train = _like_train(sheet, role, options.columns)
            unnamed = not any(name and not name.isdigit() for name in sheet.header or ())
            found = like_train or (_by_values(sheet, role) if unnamed else found)
            certain = False
    spare = _spare_columns(sheet, found)
    claims = claims_of(sheet.header or (), names)
    skipped = {*found.values(), *(at for _, at in claims.get("-", ()))}
    if own and "=" not in own:
        skipped.update(range(len(own.split(","))))
    if options.ignore_times:
        skipped.update(at for _, at in claims.get("time", ()) if may_be_times(sheet.sample[at]))
    wanted = [at for _, at in claims.get("context", ()) if at not in found.values()]
    # Of two columns with one name, the first.
    context = {plain((sheet.header or ())[at]): at for at in reversed(wanted)}
    _drop_unused(found, sheet, role, options)
    columns = replace(
        _with_compound(sheet, found, certain),
        context={(sheet.header or ())[at]: at for at in sorted(context.values())},
        skipped=frozenset(skipped),
    )
    if role in SUBMISSION_ROLES and sheet.width == 1 and are_ratings(sheet.sample[0]):
        return Columns({"rating": 0}, certain=True)
    on_one_scale = sheet.width > 5 and len(set(chain(*sheet.sample))) <= _MOST_STEPS
    if role in ("train", "any") and on_one_scale and not sheet.header and looks_like_grid(sheet):
        raise InputError(f"{sheet.name} has {sheet.width:,} columns of numbers. {GRID_ADVICE}")
    has_ids = columns.compound or {"user", "item"} <= found.keys()
    row_id = "item" if sheet.in_blocks else "id"
    if role == "folds" and not (has_ids and "fold" in found):
        raise InputError(f"{sheet.name} needs the columns user, item and fold.")
    if not has_ids and not (role in SUBMISSION_ROLES and row_id in found):
        raise _unclear(sheet, role, "which columns hold the user and the item")
    if needs_rating and "rating" not in found:
        if role == "train" and not spare and options.implicit:
            raise InputError(f"{sheet.name} has no ratings, so drop --liked-from.")
        if role == "train" and not spare:
            raise InputError(
                f"{sheet.name} has pairs but no ratings ({sheet.form}). Is it the test file? If "
                "the ratings are in a second file, give --train-ratings; if the separator is "
                f"wrong, --sep. {IMPLICIT_ADVICE}"
            )
        if sheet.header and not spare:
            header = shown(sheet.sep.join(sheet.header))
            raise InputError(
                f"{sheet.name} has no column for a rating, only {header}. "
                f"Is it the test file? If not, name the columns with {columns_flag(role)}."
            )
        raise _unclear(sheet, role, "which column holds the rating")
    return columns


def _drop_unused(found: Found, sheet: Sheet, role: Role, options: ReadOptions) -> None:
    wants_times = role in ("train", "test", "sample", "any") and not options.ignore_times
    if "time" in found and not (wants_times and any(sheet.sample[found["time"]])):
        del found["time"]
    filler = set(sheet.sample[found["rating"]]) if role == "any" and "rating" in found else ()
    if len(filler) == 1 and not any(map(is_number, filler)):
        del found["rating"]
    if role in ("history", "folds") or (role == "train" and options.train_ratings):
        found.pop("rating", None)
    if role not in ("folds", "submission"):
        found.pop("fold", None)


def _unclear(sheet: Sheet, role: Role, question: str) -> InputError:
    top = sheet.header or [column[0] for column in sheet.sample]
    if role in ("train", "any") and looks_like_grid(sheet):
        return InputError(f"{sheet.name}: cannot tell {question}. {GRID_ADVICE}")
    example = "user,item" if role in ("test", "history") else "user,item,rating"
    split = " If the fields are split wrongly, give --sep." if sheet.width == 1 else ""
    split += f" Or name them: {columns_flag(role)} user=NAME,item=NAME,rating=NAME." * bool(
        sheet.header
    )
    if role in ("train", "any") and not sheet.header and sheet.width > 3:
        split += f" {LINES_ADVICE}"
    elif role == "train" and "rating" in question:
        split += " If there is none, give --implicit or a list metric."
    return InputError(
        f"{sheet.name}: cannot tell {question} in {shown(sheet.sep.join(top))}. Say what each "
        f"column holds ({sheet.width} in all), in order, such as {columns_flag(role)} {example} "
        f"(the words are {', '.join(MEANINGS[:-1])}, and - to skip a column).{split}"
    )


def _like_train(sheet: Sheet, role: Role, spec: str | None) -> Found:
    """The training file's order of columns, less what a narrower file must lack."""
    if not spec or "=" in spec:
        return {}
    meanings = listed_meanings(spec, "--columns")
    filled = _spare_columns(sheet, {})
    for lacking in ((), ("rating",), ("time",), ("rating", "time"), ("rating", "time", None)):
        kept = [meaning for meaning in meanings if meaning not in lacking]
        found = positions_of(kept, filled)
        stands_for_rating = "time" in found and "rating" in lacking and role != "history"
        if stands_for_rating and not looks_like_times(sheet.sample[found["time"]]):
            continue
        if len(kept) == len(filled) and ("rating" in found or role not in SUBMISSION_ROLES):
            return found
    return {}


def names_in(layout: Layout) -> dict[str, str]:
    """What the names of a trained model's columns stand for."""
    names = {plain(name): "context" for name, _ in layout.context}
    return names | dict(zip(map(plain, layout.names), ("user", "item", "time"), strict=False))


def claims_of(header: Sequence[str], given: Mapping[str, str]) -> dict[str, list[tuple[int, int]]]:
    """For each meaning, the columns whose names claim it: their doubts and places, surest first."""
    claims: dict[str, list[tuple[int, int]]] = {}
    for at, name in enumerate(header):
        if claim := (given[plain(name)], -2) if plain(name) in given else meaning_of(name):
            # Beside `item_id`, a `place_id` is context, and so is a `place` beside `item`.
            doubt = min(claim[1], -1) if plain(name) in ("userid", "itemid") else claim[1]
            doubt += claim[0] in ("user", "item") and doubt > 0 and plain(name) != claim[0]
            claims.setdefault(claim[0], []).append((doubt, at))
    return {meaning: sorted(rivals) for meaning, rivals in claims.items()}


def _by_name(sheet: Sheet, role: Role, given: Mapping[str, str], needs_rating: bool) -> Found:
    header = sheet.header or ()
    claims = claims_of(header, given)
    set_aside = {at for what in ("-", "context") for _, at in claims.pop(what, ())}
    doubt = -3 if role in ("submission", "sample") else 9
    claims.setdefault("rating", []).extend((doubt, at) for _, at in claims.pop("prediction", ()))
    claims["time"] = [
        (doubt, at)
        for doubt, at in claims.get("time", ())
        if doubt < 0 or may_be_times(sheet.sample[at])
    ]
    found = {}
    for meaning, rivals in ((meaning, rivals) for meaning, rivals in claims.items() if rivals):
        (doubt, at), *others = sorted(rivals)
        if others and others[0][0] == doubt:
            rivals_named = f"{shown(header[at])} or {shown(header[others[0][1]])}"
            raise _unclear(sheet, role, f"whether {rivals_named} is the {meaning}")
        found[meaning] = at
    spare = [at for at in _spare_columns(sheet, found) if at not in set_aside]
    spare = [at for at in spare if not is_index_name(header[at])]
    _add_by_elimination(found, spare, sheet, role, needs_rating)
    return found


def _add_by_elimination(
    found: Found, spare: list[int], sheet: Sheet, role: Role, needs_rating: bool
) -> None:
    """If one thing is missing and one column that is left over could hold it, it does."""
    header = sheet.header or ()
    whole_id = found.keys() & {"user_item", "item_user"} or (
        "id" in found and (role in SUBMISSION_ROLES or compound_pattern(sheet.sample[found["id"]]))
    )
    missing = [side for side in ("user", "item") if side not in found and not whole_id]
    ids = [at for at in spare if is_id_name(header[at])]
    if len(missing) == len(ids) == 1:
        found[missing.pop()] = ids[0]
        spare.remove(ids[0])
    if role == "any" and not missing and len(spare) == 1:
        needs_rating = are_ratings(sheet.sample[spare[0]]) and not is_id_name(header[spare[0]])
    missing += ["rating"] if needs_rating and "rating" not in found else []
    if len(spare) == 1 and len(missing) == 1 and found:
        found[missing[0]] = spare[0]
    elif missing == ["user", "item"] and sheet.width == 2 and "rating" in found:
        found.setdefault("id", 1 - found["rating"])


def _spare_columns(sheet: Sheet, found: Found) -> list[int]:
    return [
        at for at, values in enumerate(sheet.sample) if any(values) and at not in found.values()
    ]


def _in_blocks(sheet: Sheet, role: Role) -> Found:
    if sheet.width == 2:
        return {"item": 0, "rating" if role in SUBMISSION_ROLES else "user": 1}
    return {"item": 0, "user": 1} | _trailing(sheet, role, range(2, sheet.width))


def _by_values(sheet: Sheet, role: Role) -> Found:
    """With no header: the user, the item, then a rating and a time told apart by their looks."""
    filled = _spare_columns(sheet, {})
    if not filled:
        return {}
    first = sheet.sample[filled[0]]
    counts = len(first) > 2 and any(
        all(value == str(n) for n, value in enumerate(first, start)) for start in (0, 1)
    )
    if counts and len(filled) > 2 and (sheet.header or _is_index(sheet, role, filled)):
        filled = filled[1:]
    rest = [sheet.sample[at] for at in filled[1:]]
    is_row_id = compound_pattern(sheet.sample[filled[0]]) or (rest and role in SUBMISSION_ROLES)
    if is_row_id and len(rest) < 2 and all(map(_are_numbers, rest)):
        return positions_of(["id", "rating"], filled)
    if role == "folds":
        return positions_of(["user", "item", "fold"], filled)
    ids = positions_of(["user", "item"], filled)
    if (
        sheet.sep == " "
        and not any(map(str.isdigit, "".join(chain(*sheet.sample))))
        and len(filled) > 2
    ):
        raise InputError(f"{sheet.name} has words and no numbers: it is text, not a table.")
    return ids if role == "history" else ids | _trailing(sheet, role, filled[2:])


def _is_index(sheet: Sheet, role: Role, filled: list[int]) -> bool:
    """A first column that counts the rows is an index, unless each user has just one row."""
    n_plain = sum(not looks_like_times(sheet.sample[at]) for at in filled[2:])
    if n_plain == 1 and role in ("test", "history"):
        third = sheet.sample[filled[2]]
        if len(set(third)) > _MOST_STEPS and not any("." in value for value in third):
            raise _unclear(sheet, role, "whether the first column is the user or a row number")
    return n_plain > 1


def _trailing(sheet: Sheet, role: Role, columns: Sequence[int]) -> Found:
    times = [at for at in columns if looks_like_times(sheet.sample[at])]
    numbers = [at for at in columns if at not in times and _are_numbers(sheet.sample[at])]
    if len(times) > 1 or len(numbers) > 1:
        raise _unclear(sheet, role, "which columns hold the rating and the time")
    return positions_of(["rating"], numbers) | positions_of(["time"], times)


def are_ratings(values: Sequence[str]) -> bool:
    return (_are_numbers(values) and not looks_like_times(values)) or are_truths(values)


def _are_numbers(values: Sequence[str]) -> bool:
    return sum(map(is_number, values)) >= len(values) / 2


def _with_compound(sheet: Sheet, found: Found, certain: bool) -> Columns:
    meaning = next((name for name in ("user_item", "item_user", "id") if name in found), None)
    if meaning is None or {"user", "item"} <= found.keys():
        return Columns(found, certain)
    values = sheet.sample[found[meaning]]
    found["id"] = found.pop(meaning)
    pattern = compound_pattern(values)
    if pattern is None:
        return Columns(found, certain)
    item_first, certain = meaning == "item_user", meaning != "id"
    # A separate user or item column shows which half is which.
    for side in found.keys() & {"user", "item"}:
        own = list(zip(values, sheet.sample[found[side]], strict=True))
        leads = sum(both.startswith(one) for both, one in own)
        ends = sum(both.endswith(one) for both, one in own)
        item_first, certain = (leads >= ends) == (side == "item"), True
    return Columns(found, certain, (found["id"], pattern), item_first)
