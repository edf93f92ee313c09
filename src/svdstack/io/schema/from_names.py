"""What a header says: by the flags' names, by those that other tables use, and by common ones."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from svdstack.io.cells import Cells
from svdstack.io.names import (
    are_placeholders,
    is_id_name,
    is_index_name,
    meaning_of,
    meant_by,
    plain,
)
from svdstack.io.numbers import are_ratings
from svdstack.io.options import ReadOptions
from svdstack.io.schema.from_flags import names_in_flags, spellings_of
from svdstack.io.schema.roles import SIDES, UNUSED, Known, Schema
from svdstack.io.table import Table
from svdstack.io.times import looks_like_times, may_be_times

Told = Mapping[str, tuple[str, str]]
"""For a plain name, its meaning and the reason for that."""
BY_FLAG, BY_ANOTHER_TABLE = -4, -2
_FEW_WORDS = 40


class Claim(NamedTuple):
    doubt: int
    """Of two claims to a role, the lower wins."""
    at: int
    why: str


def claims_of(schema: Schema, told: Told) -> dict[str, list[Claim]]:
    """For each meaning, the free columns whose names claim it, the surest first."""
    flagged, claims = names_in_flags(schema), dict[str, list[Claim]]()
    for at, name in enumerate(schema.table.header or ()):
        key, claim = plain(name), meaning_of(name)
        if flag := next((flagged[one] for one in spellings_of(name) if one in flagged), None):
            (what, why), doubt = flag, BY_FLAG
        elif key in told:
            (what, why), doubt = told[key], BY_ANOTHER_TABLE
        elif claim:
            (what, doubt), why = claim, "its name"
            # Beside `item_id` a `place_id` is context, and so it is beside `item`.
            doubt = -1 if key in ("userid", "itemid") else 2 * doubt + (key != what)
            doubt = 0 if key in SIDES else doubt
        else:
            continue
        if what == "prediction":
            is_wanted = schema.purpose in ("sample", "submission")
            what, doubt = "rating", BY_ANOTHER_TABLE - 1 if is_wanted else 99
        if at not in schema.roles:
            claims.setdefault(what, []).append(Claim(doubt, at, why))
    return {what: sorted(rivals) for what, rivals in claims.items()}


def by_names(schema: Schema, told: Told, known: Known) -> None:
    columns, claims = schema.table.columns, claims_of(schema, told)
    for what in (UNUSED, "context"):
        for claim in claims.pop(what, ()):
            schema.give(claim.at, what, claim.why)
    for what, rivals in claims.items():
        rivals = [] if schema.has(what) else rivals
        if what == "time":
            rivals = [c for c in rivals if c.doubt < 0 or may_be_times(columns[c.at].examples)]
            # Beside a `date`, a `time` of 14 or 1430 is the time of day.
            dated = [c for c in rivals if c.doubt < 0 or looks_like_times(columns[c.at].examples)]
            rivals = dated or rivals
        best = [claim for claim in rivals if claim.doubt == rivals[0].doubt]
        if len(best) > 1 and what in SIDES:
            best = [c for c in best if known.share(what, columns[c.at].examples) > 0.5] or best
        if len(best) > 1:
            titles = " or ".join(schema.table.title(claim.at) for claim in best[:2])
            raise schema.unclear(f"whether {titles} is the {what}")
        if best:
            schema.give(best[0].at, what, best[0].why)
    for at, name in enumerate(schema.table.header or ()):
        if at not in schema.roles and is_index_name(name) and not columns[at].is_blank:
            schema.give(at, "index", "its name")


def is_unnamed(table: Table, options: ReadOptions) -> bool:
    """It has no header, or one that only numbers the columns and that no flag refers to."""
    specs = options.columns, options.test_columns, options.history_columns
    is_referred_to = any("=" in (spec or "") for spec in specs) or options.context_names
    if is_referred_to:
        return all(not name or name.isdigit() for name in table.header or ())
    return are_placeholders(table.header or ())


def told_by_training(known: Known) -> Told:
    return {name: (what, "the training file's name for it") for name, what in known.names.items()}


def told_by_test(schema: Schema, test: Table | None, sample: Table | None, lists: bool) -> Told:
    """What the test file and the sample say about the training file's columns."""
    flagged = names_in_flags(schema)
    ours = {n: cells for n, cells in named_columns(schema.table).items() if n not in flagged}
    asked, shape = named_columns(test or sample), named_columns(sample)
    ids = [plain(name) for name in schema.table.header or () if is_id_name(name)]
    told = _ids_of_lists(ours, ids, shape or asked) if lists else _ids_among_context(ours, ids)
    if schema.options.needs_ratings and not lists and not schema.options.train_ratings:
        told |= _target(ours, ids, asked, shape, has_test=test is not None)
    taken = {meaning for meaning, _ in flagged.values()}
    return {name: entry for name, entry in told.items() if entry[0] not in taken}


def named_columns(table: Table | None) -> dict[str, Cells]:
    columns = zip(table.header, table.columns, strict=True) if table and table.header else ()
    return {plain(name): cells for name, cells in columns if not is_index_name(name)}


def _ids_of_lists(
    ours: Mapping[str, Cells], ids: Sequence[str], shape: Mapping[str, Cells]
) -> dict[str, tuple[str, str]]:
    """The lists are for the sample's first column, and its others are named after the item."""
    key, *others = list(shape) or [""]
    told = {}
    is_id = key in ids or meant_by(key) in ("user", "")
    if key in ours and is_id and meant_by(key) != "item" and not ours[key].is_unique:
        told[key] = "user", "the lists are for these"
    stems = {name.rstrip("0123456789").removesuffix("list").removesuffix("s") for name in others}
    items = [name for name in ours if name in stems and meant_by(name) in ("item", "")]
    if len(items) == 1 and len(stems) == 1 and items != [key]:
        told[items[0]] = "item", "the lists are named after it"
    return told if all(len({*ours[name].examples}) > 2 for name in told) else {}


def _ids_among_context(ours: Mapping[str, Cells], ids: Sequence[str]) -> dict[str, tuple[str, str]]:
    """Beside `question_id`, a `course` with a few words is not the item."""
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


def _target(
    ours: Mapping[str, Cells],
    id_names: Sequence[str],
    asked: Mapping[str, Cells],
    sample: Mapping[str, Cells],
    *,
    has_test: bool,
) -> dict[str, tuple[str, str]]:
    """The column that the sample names, or else the one that the test file lacks."""
    meanings = {name: meaning_of(name) or ("", 0) for name in ours}
    lacked = [
        name
        for name, cells in ours.items()
        if meanings[name][0] in ("", "rating", "prediction")
        and name not in id_names
        and are_ratings(cells.examples)
    ]
    if len(in_sample := [name for name in lacked if name in sample]) > 1 and has_test:
        in_sample = [name for name in in_sample if name not in asked or asked[name].is_constant]
    if len(in_sample) == 1 and (has_test or sample[in_sample[0]].is_constant):
        return {in_sample[0]: ("rating", "the sample names it")}
    lacked = [name for name in lacked if name not in asked or asked[name].is_constant]
    # A column that is always the same in the test file may be filler, or a sparse flag.
    absent = [n for n in lacked if n not in asked or not are_ratings(asked[n].examples)]
    lacked = absent or lacked
    # A test file may hold its answers. But a rating that is fixed for each item describes it.
    named = [name for name in ours if meanings[name][0] == "rating"]
    ids = [ours[name] for name in ours if meanings[name][0] in SIDES or name in id_names]
    answers = [n for n in named if n in lacked or not any(map(ours[n].follows, ids))]
    if answers:
        lacked = [name for name in lacked if name in answers]
        surest = min(meanings[name][1] for name in answers)
        if surest == 0 and not {"target", "label", "y"} & {*lacked}:
            return {}
    if len(lacked) == 1 and ours.keys() & asked.keys():
        return {lacked[0]: ("rating", "the test file lacks it")}
    return {}
