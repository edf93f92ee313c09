"""The column that holds each row's kind of event: finding it, and numbering the kinds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from svdstack.arrays import Floats
from svdstack.data.ids import comparable
from svdstack.data.interactions import TARGET_EVENT
from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.formats import BatchStream, Syntax, shown
from svdstack.io.names import is_event_name, is_event_word, is_number
from svdstack.io.options import ReadOptions
from svdstack.io.schema.of_lists import find_list_mark, rest_of_keys
from svdstack.io.schema.roles import SIDES, Schema
from svdstack.io.table import RawTable

MOST_KINDS = 30


def target_event(options: ReadOptions) -> tuple[str, ...]:
    """The kinds that are known before any file is read: that of --target-event, or none."""
    return () if options.target_event is None else tuple(_keys([options.target_event]))


def _keys(texts: Sequence[str]) -> pd.Index:
    """The kinds' names without their case, a final full stop, or the `.0` of a number."""
    keys = comparable(pd.Index([*texts], dtype="str").str.normalize("NFKC"))
    return keys.str.lower().str.removesuffix(".")


def find_event_column(schema: Schema) -> None:
    """Assign the column that holds the target event, or in a later file other known kinds."""
    kinds = schema.known.events
    if not kinds or schema.has("event") or schema.purpose in ("sample", "submission", "folds"):
        return
    guessed = [at for at in schema.all_of("rating") if "--" not in schema.roles[at].why]
    values = {at: _kinds_in(schema.columns[at]) for at in [*schema.free(), *guessed]}
    # A number in a later file may as well be a count or an id.
    wanted = {kind for kind in kinds if not (is_number(kind) and len(schema.known.users))}
    found = [at for at, theirs in values.items() if wanted.intersection(theirs)]
    found = [at for at in found if is_event_name(schema.name_of(at))] or found
    if len(found) > 1:
        titles = " and ".join(map(schema.table.title, found[:2]))
        raise InputError(
            f"{schema.table.name}: both {titles} hold {shown(kinds[0])}. Say which has the kinds "
            "of event, with --columns event=NAME."
        )
    found = found or [at for at in values if values[at] and is_event_name(schema.name_of(at))]
    if len(found) == 1:
        schema.assign(found[0], "event", "it holds kinds of event")


def check_has_no_events(schema: Schema) -> None:
    """Refuse interactions that seem to be of several kinds, when no target kind was named."""
    ids = [schema.columns[at] for at in schema.all_of(*SIDES)]
    for at in [*schema.all_of("event"), *schema.free()]:
        cells, name = schema.columns[at], schema.name_of(at)
        kinds = _kinds_in(cells)
        if at in schema.roles or (
            _seem_events(kinds, name) and not any(map(cells.depends_only_on, ids))
        ):
            skip = f"give --columns skip={name}" if name else "skip it with - in --columns"
            raise InputError(
                f"{schema.table.name}: {schema.table.title(at)} seems to hold kinds of event "
                f"({shown(', '.join(kinds))}). Name the one to predict with --target-event. To "
                f"count them all alike, {skip}."
            )


def with_lists_of_the_target(schema: Schema) -> Schema:
    """Of a sample or a submission with a list for each user and kind of event, the target's rows.

    The kind is in a key such as `45_clicks`, or in a column. The rows that are kept no longer
    follow the file's own text, so a submission is written as a plain table.
    """
    table, kinds = schema.table, schema.known.events
    _check_has_one_column_of_lists(schema)
    if (cells := _kinds_of_lists(schema)) is None:
        return schema
    found = _kinds_in(cells)
    wanted = [k for k in found if kinds and k.removesuffix("s") == kinds[0].removesuffix("s")]
    if len(wanted) != 1:
        advice = "Take one kind at a time with --target-event, or keep only the rows of one kind."
        if kinds:
            advice = f"None is {shown(kinds[0])}. Keep only the rows of one kind."
        raise InputError(
            f"{table.name} has a list for each user and kind of event ({shown(', '.join(found))}), "
            f"and a run's lists are for one kind. {advice}"
        )
    labels, codes = cells.encoded()
    kept = table.take(np.flatnonzero((_keys(labels.to_pylist()) == wanted[0])[codes]))
    form = f"{table.stream.form}; only the rows for {shown(wanted[0])} count"
    form += ", so run once for each kind and join the submissions" * (schema.purpose == "sample")
    syntax: Syntax = "parquet" if table.stream.syntax == "parquet" else "typed"
    stream = BatchStream(table.name, form, lambda: iter(()), syntax)
    return replace(schema, table=RawTable(stream, table.header, kept.columns))


def _kinds_of_lists(schema: Schema) -> Cells | None:
    """The kind of event of each row, if the rows are lists for several kinds."""
    if (rest := rest_of_keys(schema)) is not None:
        found = _kinds_in(rest)
        are_known = schema.has_lists and len(found) > 1 and {*found} <= {*schema.known.events}
        return rest if are_known or _seem_events(found) else None
    users = schema.cells("user")
    if not schema.has_lists or users is None or users.is_unique:
        return None
    for at in [*schema.all_of("event"), *schema.free()]:
        if _seem_events(_kinds_in(cells := schema.columns[at]), schema.name_of(at)):
            return cells
    return None


def _check_has_one_column_of_lists(schema: Schema) -> None:
    """Refuse columns such as `clicks` and `orders`, unless a flag says which holds the items."""
    named = [at for at in range(schema.table.width) if is_event_word(schema.name_of(at))]
    at = schema.at("item")
    if at not in named or not schema.has_lists or "--" in schema.roles[at].why:
        return
    for other in named:
        if other != at and (schema.columns[other].is_list or find_list_mark(schema, other)):
            raise InputError(
                f"{schema.table.name} has lists under both {schema.table.title(at)} and "
                f"{schema.table.title(other)}, and a run's lists are for one kind of event. Name "
                "their column with --submission-columns item=NAME. The others stay as they are."
            )


def _seem_events(kinds: Sequence[str], name: str = "") -> bool:
    """Whether a column of this name and these distinct values holds several kinds of event."""
    are_words = 2 * sum(map(is_event_word, kinds)) > len(kinds)
    return len(kinds) > 1 and (is_event_name(name) or are_words)


def number_events(schema: Schema, known: tuple[str, ...]) -> tuple[tuple[str, ...], Floats]:
    """The `known` kinds followed by any new ones, and the number of each row's."""
    table, at = schema.table, schema.all_of("event")[0]
    labels, codes = table.columns[at].encoded()
    keys = _keys(labels.to_pylist())
    if len(empty := np.flatnonzero((keys == "")[codes])):
        raise table.error(empty[0], "the kind of event is empty. Fill it in or remove the row.")
    # The rarest first, so that no number depends on what a kind is called.
    counts = pd.Series(np.bincount(codes, minlength=len(keys))).groupby(keys).sum()
    new = counts[counts > 0].drop([*known], errors="ignore").sort_values(kind="stable")
    kinds = *known, *new.index
    if len(kinds) > MOST_KINDS:
        raise InputError(
            f"{table.name}: {table.title(at)} has {len(kinds):,} kinds of event, and at most "
            f"{MOST_KINDS} are taken. If another column holds them, give --columns event=NAME."
        )
    return kinds, (TARGET_EVENT + pd.Index(kinds).get_indexer(keys)).astype(np.float32)[codes]


def _kinds_in(cells: Cells) -> list[str]:
    """A column's distinct values, or none if they are too many to be kinds of event."""
    cells = cells.members
    if len({*cells.examples}) > MOST_KINDS or len(cells.distinct) > MOST_KINDS:
        return []
    return sorted({*_keys(cells.distinct.to_pylist())})
