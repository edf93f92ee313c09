"""The column that holds each row's kind of event: finding it, and numbering the kinds."""

import numpy as np
import pandas as pd

from svdstack.arrays import Floats
from svdstack.data.ids import comparable
from svdstack.data.interactions import TARGET_EVENT
from svdstack.errors import InputError
from svdstack.io.cells import Cells
from svdstack.io.formats import shown
from svdstack.io.names import is_event_name, is_event_word, is_number
from svdstack.io.schema.roles import SIDES, Schema

MOST_KINDS = 30


def event_key(text: str) -> str:
    """A kind's name without its case, and without the `.0` of a number."""
    return str(comparable(pd.Index([text], dtype="str"))[0]).lower()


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
        seem_events = is_event_name(name) or 2 * sum(map(is_event_word, kinds)) > len(kinds)
        if at in schema.roles or (
            len(kinds) > 1 and seem_events and not any(map(cells.depends_only_on, ids))
        ):
            skip = f"give --columns skip={name}" if name else "skip it with - in --columns"
            raise InputError(
                f"{schema.table.name}: {schema.table.title(at)} seems to hold kinds of event "
                f"({shown(', '.join(kinds))}). Name the one to predict with --target-event. To "
                f"count them all alike, {skip}."
            )


def number_events(schema: Schema, known: tuple[str, ...]) -> tuple[tuple[str, ...], Floats]:
    """The `known` kinds followed by any new ones, and the number of each row's."""
    table, at = schema.table, schema.all_of("event")[0]
    labels, codes = table.columns[at].encoded()
    keys = comparable(pd.Index(labels.to_pylist(), dtype="str")).str.lower()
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
    return sorted({*map(event_key, cells.distinct.to_pylist())})
