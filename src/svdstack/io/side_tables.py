"""Tables about users or items, joined on their ids and turned into features."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import SideFeatures
from svdstack.data.text import as_numbers, cleaned, find_format, list_mark, members_of
from svdstack.errors import InputError
from svdstack.features.side_features import encode_column, side_by_side
from svdstack.io.formats import shown
from svdstack.io.id_columns import read_ids, reconciled
from svdstack.io.names import plain
from svdstack.io.numeric_columns import are_numbers
from svdstack.io.options import ReadOptions
from svdstack.io.schema.roles import Schema

_FEATURE_NAMES = ("col", "feature", "featureid")
"""Of the middle column in a table of triples."""
_ROWS_OF_A_LONG_TABLE = 1.5
"""From this many rows for each id on, a number that varies is a code, such as a tag's."""
_MOST_NAMED = 8


def read_side_tables(
    schemas: Sequence[Schema], side: str, known: IdMap, notes: list[str]
) -> tuple[IdMap, SideFeatures | None]:
    """The known ids followed by those that only these tables have, and the features of all.

    Tables with the same columns are parts of one. The columns of others stand side by side.
    """
    ids, groups = known, dict[tuple[str, ...], list[tuple[Schema, pd.DataFrame]]]()
    for number, schema in enumerate(schemas):
        ids, frame = _feature_texts(schema, side, known, ids)
        names = sorted(plain(schema.name_of(at)) for at in schema.all_of("feature"))
        groups.setdefault((*names, "" if all(names) else str(number)), []).append((schema, frame))
    blocks = [
        block for parts in groups.values() for block in _encoded(parts, side, known, ids, notes)
    ]
    return ids, side_by_side(blocks) if any(block.shape[1] for block in blocks) else None


def _feature_texts(
    schema: Schema, side: str, known: IdMap, ids: IdMap
) -> tuple[IdMap, pd.DataFrame]:
    """The text of its features, indexed by code."""
    table, key, others = schema.table, schema.all_of(side)[0], schema.all_of("feature")
    if not others:
        raise InputError(f"{table.name} needs an id column and at least one more.")
    if _has_units(schema, key, known):
        table = table.take(np.arange(1, len(table)))
    labels = reconciled(read_ids(table.columns[key], side, table), known, side, table.name)
    ids, codes = ids.extend(labels)
    if not (codes < len(known)).any():
        raise InputError(
            f"No {side} of {table.name} is in the training file. Its ids, such as "
            f"{shown(labels[0])}, were taken from {table.title(key)}, and no other column holds "
            f"ids such as {shown(known.labels[0])}."
        )
    columns = {}
    for at in others:
        cells, name = table.columns[at], schema.name_of(at)
        text = pd.Series(cells.text().to_pandas(), dtype="str").set_axis(codes)
        if cells.holds_numbers and schema.options.decimal == ",":
            text = text.str.replace(".", ",")
        # By its values alone, a long tail of tags looks like prose.
        are_tags = (
            plain(name).endswith(("tags", "keywords")) and not text.str.contains("[|,;]").any()
        )
        if name.endswith(":token_seq") or (are_tags and not list_mark(cleaned(text))):
            text = text.str.replace(" ", "|")
        columns[at] = text
    return ids, pd.DataFrame(columns, copy=False)


def _has_units(schema: Schema, key: int, known: IdMap) -> bool:
    """A first row of words such as `kg`, above numbers, that is about no known id."""
    columns = schema.table.columns
    if len(schema.table) < 3 or known.encode([columns[key][0] or "?"])[0] != UNKNOWN:
        return False
    numeric = [columns[at] for at in schema.all_of("feature") if are_numbers(columns[at].examples)]
    firsts = cleaned(pd.Series([cells[0] for cells in numeric], dtype="str"))
    return len(firsts) > 0 and not any(are_numbers([text]) for text in firsts)


def _encoded(
    parts: Sequence[tuple[Schema, pd.DataFrame]],
    side: str,
    known: IdMap,
    ids: IdMap,
    notes: list[str],
) -> list[csr_array]:
    schema, options = parts[0][0], parts[0][0].options

    def by_name(one: Schema, frame: pd.DataFrame) -> pd.DataFrame:
        return frame[sorted(frame, key=lambda at: (plain(one.name_of(at)), at))]  # type: ignore[arg-type]

    order = by_name(*parts[0]).columns
    frame = pd.concat(by_name(*part).set_axis(order, axis=1) for part in parts).sort_index(axis=1)
    blocks = {}
    for at in schema.all_of("feature"):
        name = schema.name_of(at)
        is_category = schema.table.columns[at].is_category or ":token" in name
        is_category |= plain(name) in _FEATURE_NAMES
        cells = _one_for_each_id(frame[at], options, is_category=is_category)
        blocks[at] = encode_column(cells, len(ids), options.decimal, options.date_order)
    idle = [schema.table.title(at) for at, block in blocks.items() if not block.shape[1]]
    n_known = np.count_nonzero(frame.index.unique() < len(known))
    notes.append(
        f"{' and '.join(one.table.name for one, _ in parts)}: {len(frame):,} rows, joined on "
        f"{schema.table.title(schema.all_of(side)[0])}, for {n_known:,} of {len(known):,} known "
        f"{side}s; {sum(block.shape[1] for block in blocks.values()):,} features from "
        f"{len(blocks) - len(idle)} of {len(blocks)} columns"
        + (
            f" (none from {', '.join(idle[:_MOST_NAMED])}{', ...' * bool(idle[_MOST_NAMED:])})"
            if idle
            else ""
        )
    )
    return list(blocks.values())


def _one_for_each_id(cells: pd.Series, options: ReadOptions, *, is_category: bool) -> pd.Series:
    """`cells` is indexed by code. An id's several values become a list, or numbers their mean."""
    if not cells.index.is_unique:
        is_long = len(cells) >= _ROWS_OF_A_LONG_TABLE * cells.index.nunique()
        cells = cleaned(cells)
        cells = cells[~pd.MultiIndex.from_arrays([cells.index, cells]).duplicated()]
    if not cells.index.is_unique:
        reading = find_format(cells, options.decimal, options.date_order)
        if reading.kind in ("number", "date") and not is_category:
            numbers = pd.Series(as_numbers(cells, reading), cells.index)
            if reading.kind == "date" or not is_long or (numbers % 1 > 0).any():
                return numbers.groupby(level=0).mean()
        members = members_of(cells, reading.mark if reading.kind == "list" else "|")
        cells = members.groupby(level=0).agg("|".join)
    return cells.astype("category") if is_category else cells
