"""What the test file and the sample say about the training file's columns."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import pandas as pd

from svdstack.errors import InputError
from svdstack.features.cells import MISSING
from svdstack.io.column_flags import given_names
from svdstack.io.columns import are_ratings, find_columns
from svdstack.io.formats.sheet import Sheet, shown
from svdstack.io.names import (
    is_count_name,
    is_id_name,
    is_index_name,
    is_number,
    meaning_of,
    meant_by,
    plain,
)
from svdstack.io.options import ReadOptions
from svdstack.io.times import looks_like_times
from svdstack.suggestions import did_you_mean

_REPEATS_THAT_TELL = 10
_LABEL_NAMES = ("click", "clicked", "isclick", "bought", "purchased")
Samples = dict[str, Sequence[str]]
"""The first values of each named column, by its plain name."""


def explain(
    train: Sheet, test: Sheet | None, sample: Sheet | None, options: ReadOptions
) -> dict[str, str]:
    """The meanings that the training file's header alone might not give, by plain name."""
    ours, asked = _by_name(train), _by_name(test or sample)
    wanted = options.context_names
    for name in wanted or ():
        for sheet, has in ((train, ours), (test or sample, asked)):
            if sheet and plain(name) not in has:
                close = did_you_mean(name, sheet.header or ())
                raise InputError(f"--context: {sheet.name} has no column {shown(name)}.{close}")
    names = {plain(name): "context" for name in wanted or ()}
    free = {name: values for name, values in ours.items() if name not in names}
    if options.implicit:
        names |= _of_interactions(free, options)
    if (
        options.needs_ratings
        and not _is_told_the_rating(options)
        and (target := _target(train, free, asked, _by_name(sample), test))
    ):
        names[target] = "rating"
    if not options.columns:
        names |= _ids(train, {name: values for name, values in free.items() if name in asked})
    if wanted is None and (asked or options.context):
        columns = find_columns(train, "train", options, names)
        # A column that the test file leaves empty is one that it lacks.
        shared = {
            name for name in ours if not asked or any(asked.get(name, ())) or not any(ours[name])
        }
        shared &= (asked or ours).keys()
        names |= {name: "context" for name in columns.spare_names(train) if name in shared}
    return names


def unused_in_training(train: Sheet, test: Sheet | None, used: Mapping[str, str]) -> list[str]:
    """A note on the columns that could help in validation, and then not on the leaderboard."""
    ours, asked = _by_name(train), _by_name(test)
    only = [
        name
        for name in train.header or ()
        if plain(name) not in used and any(ours.get(plain(name), ()))
        if not any(asked.get(plain(name), ()))
    ]
    if test is None or not only:
        return []
    return [f"Never used, since only the training file has them: {', '.join(map(shown, only))}"]


def _by_name(sheet: Sheet | None) -> Samples:
    columns = zip(sheet.header, sheet.sample, strict=True) if sheet and sheet.header else ()
    return {plain(name): values for name, values in columns if not is_index_name(name)}


def _of_interactions(ours: Samples, options: ReadOptions) -> dict[str, str]:
    """A count is known by its name, and a time by its looks. A price is neither."""
    named = {meaning[0] for name in ours if (meaning := meaning_of(name))}
    named |= {*given_names(options.columns, "--columns").values()}
    unnamed = {name: values for name, values in ours.items() if not meaning_of(name)}
    fitting = {
        "rating": [
            name
            for name, values in unnamed.items()
            if (is_count_name(name) or name in _LABEL_NAMES) and are_ratings(values)
        ],
        "time": [n for n, values in unnamed.items() if _are_dates(n, values)],
    }
    return {
        names[0]: what for what, names in fitting.items() if len(names) == 1 and what not in named
    }


def _are_dates(name: str, values: Sequence[str]) -> bool:
    """A large number may as well be an id."""
    is_named = "time" in name or "date" in name
    return looks_like_times(values) and (is_named or not any(map(is_number, values)))


def _is_told_the_rating(options: ReadOptions) -> bool:
    return bool(options.train_ratings or (options.columns and "=" not in options.columns))


def _ids(train: Sheet, shared: Samples) -> dict[str, str]:
    """The ids, where a column of context has a name that would pass for one."""
    id_names = [plain(name) for name in train.header or () if is_id_name(name)]
    unclaimed = [name for name in id_names if name in shared and not meaning_of(name)]
    found: dict[str, str] = {}
    for side in ("user", "item"):
        claims = [name for name in shared if meant_by(name) == side]
        if side in claims and len(claims) > 1 and f"{side}id" not in claims:
            found[side] = side
        elif len(claims) == len(unclaimed) == 1 and claims[0] not in (side, *id_names):
            # Such as `course`, with a few words, beside `question_id`.
            words, ids = shared[claims[0]], shared[unclaimed[0]]
            n_runs = sum(1 for _ in groupby(words))
            are_words = not any(map(str.isdigit, "".join(words)))
            if (
                are_words
                and 3 * len(set(words)) < min(n_runs, len(set(ids)), 40)
                and len(set(ids)) < len(ids)
            ):
                found[unclaimed[0]] = side
    return found


def _target(
    train: Sheet, ours: Samples, asked: Samples, sample: Samples, test: Sheet | None
) -> str | None:
    """The column that the sample names, or else the one that the test file lacks."""
    if not (asked or sample):
        return None
    id_names = {plain(name) for name in train.header or () if is_id_name(name)}
    meanings = {name: meaning_of(name) or ("", 0) for name in ours}
    lacked = [
        name
        for name, values in ours.items()
        if meanings[name][0] in ("", "rating", "prediction")
        and name not in id_names
        and are_ratings(values)
        and (len({*asked.get(name, ())}) <= 1 or (test is None and name in sample))
    ]
    if len(in_sample := [name for name in lacked if name in sample]) == 1:
        return in_sample[0]
    # A column that is always the same in the test file may be filler, or a sparse flag.
    lacked = [name for name in lacked if _is_absent(asked.get(name, ()))] or lacked
    # A test file may hold its answers. But a rating that is fixed for each item describes it.
    named = [name for name in ours if meanings[name][0] == "rating"]
    ids = [ours[name] for name in ours if meanings[name][0] in ("user", "item") or name in id_names]
    answers = [n for n in named if n in lacked or not any(_follows(ours[n], own) for own in ids)]
    if answers:
        lacked = [name for name in lacked if name in answers]
        surest = min(answers, key=lambda name: meanings[name][1])
        if meanings[surest][1] == 0 and not {"target", "label", "y"} & {*lacked}:
            return None
    return lacked[0] if len(lacked) == 1 and ours.keys() & asked.keys() else None


def _is_absent(values: Sequence[str]) -> bool:
    return all(value.lower() in MISSING for value in values)


def _follows(values: Sequence[str], ids: Sequence[str]) -> bool:
    rows = pd.DataFrame({"id": ids, "value": values})
    n_ids = rows["id"].nunique()
    return len(rows) - n_ids >= _REPEATS_THAT_TELL and len(rows.drop_duplicates()) == n_ids
