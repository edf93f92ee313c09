"""Side tables about users or items: finding their id column, joining them and encoding features."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from svdstack.arrays import Doubles, Floats
from svdstack.data.columns import Column
from svdstack.data.ids import UNKNOWN, IdMap
from svdstack.data.interactions import SideFeatures
from svdstack.data.text import CellFormat, as_numbers, cleaned, find_format, list_mark
from svdstack.data.vectors import (
    are_one_vector,
    column_of,
    holds_vectors,
    is_vector_name,
    numbered_runs,
    vector_column,
)
from svdstack.errors import InputError
from svdstack.features.side_features import encode_column, merge_rows_by_id, side_by_side
from svdstack.io.cells import Cells
from svdstack.io.context import RawColumn, as_column, format_of_column
from svdstack.io.formats import shown
from svdstack.io.id_columns import match_spelling, read_ids
from svdstack.io.names import is_id_name, is_index_name, is_title_name, meaning_of, meant_by, plain
from svdstack.io.notes import Note, explain
from svdstack.io.numeric_columns import are_numbers
from svdstack.io.options import Purpose, ReadOptions
from svdstack.io.schema.roles import Schema, TrainingInfo, claims_of, hints_from_training
from svdstack.io.table import RawTable

_FEATURE_NAMES = ("col", "feature", "featureid")
"""Names of the middle column in a table of (id, feature, value) triples."""
_MOST_NAMED = 8
_JUDGED_ROWS = 20_000


_Part = tuple[Schema, pd.DataFrame]
"""A table, and the text of its feature columns, indexed by code."""


class SideTables(NamedTuple):
    ids: IdMap
    """The known ids, followed by those that only the tables have."""
    features: SideFeatures | None
    titles: pd.Categorical | None
    """Each id's title or name, to show beside it."""
    notes: list[Note]


def read_side_tables(
    tables: Sequence[RawTable], side: str, known: TrainingInfo, options: ReadOptions
) -> SideTables:
    """Tables with the same columns are parts of one. The columns of others stand side by side."""
    purpose: Purpose = "user features" if side == "user" else "item features"
    ids, groups = known.ids(side), dict[tuple[str, ...], list[_Part]]()
    for number, table in enumerate(tables):
        schema = Schema(table, purpose, options, known)
        _find_key(schema, side)
        ids, frame = _feature_texts(schema, side, ids)
        names = sorted(plain(schema.name_of(at)) for at in schema.all_of("feature"))
        groups.setdefault((*names, "" if all(names) else str(number)), []).append((schema, frame))
    blocks, columns, notes = [], [], list[Note]()
    for parts in groups.values():
        _check_has_known_ids(parts, side, ids)
        encoded, kept, description = _encoded(parts, side, len(ids))
        blocks += encoded
        columns += kept
        notes += [description, *(explain(schema, description) for schema, _ in parts)]
    has_any = columns or any(block.shape[1] for block in blocks)
    titles = _titles([*chain(*groups.values())], columns, len(ids))
    return SideTables(ids, side_by_side(blocks, columns) if has_any else None, titles, notes)


def _check_has_known_ids(parts: Sequence[_Part], side: str, ids: IdMap) -> None:
    schema, frame = parts[0]
    known = schema.known.ids(side)
    if all(texts.index.min() >= len(known) for _, texts in parts):
        raise InputError(
            f"No {side} of {schema.table.name} is in the training file. Its ids, such as "
            f"{shown(ids.labels[frame.index[0]])}, were taken from "
            f"{schema.table.title(schema.all_of(side)[0])}, and no other column holds ids such as "
            f"{shown(known.labels[0])}."
        )


def _titles(parts: Sequence[_Part], kept: Sequence[Column], n_ids: int) -> pd.Categorical | None:
    """The column that is named for titles, or else the text with the shortest cells."""
    named = [
        texts[at]
        for schema, texts in parts
        for at in schema.all_of("feature")
        if is_title_name(schema.name_of(at))
    ]
    if named:
        titles = cleaned(pd.concat(named))
        return pd.Categorical(titles[~titles.index.duplicated()].reindex(range(n_ids)))
    texts = (column.labels for column in kept if column.kind == "text")
    return min(texts, key=lambda text: np.mean([*map(len, text.categories[:1000])]), default=None)


def _feature_texts(schema: Schema, side: str, ids: IdMap) -> tuple[IdMap, pd.DataFrame]:
    """`ids` extended by the table's, and the text of its feature columns, indexed by code."""
    table, key, others = schema.table, schema.all_of(side)[0], schema.all_of("feature")
    known = schema.known.ids(side)
    if not others:
        raise InputError(f"{table.name} needs an id column and at least one more.")
    if _has_units(schema, key, known):
        table = table.take(np.arange(1, len(table)))
    labels = match_spelling(read_ids(table.columns[key], side, table), known, side, table.name)
    ids, codes = ids.extend(labels)
    columns = {}
    for at in others:
        cells, name = table.columns[at], schema.name_of(at)
        text = pd.Series(cells.text().to_pandas(), dtype="str").set_axis(codes)
        if cells.holds_numbers and schema.options.decimal == ",":
            text = text.str.replace(".", ",")
        # By its values alone, a long tail of tags looks like prose.
        is_named = plain(name).endswith(("tags", "keywords"))
        are_tags = is_named and not text.str.contains("[|,;]").any()
        if name.endswith(":token_seq") or (are_tags and not list_mark(cleaned(text))):
            text = text.str.replace(" ", "|")
        columns[at] = text
    return ids, pd.DataFrame(columns, copy=False)


def _has_units(schema: Schema, key: int, known: IdMap) -> bool:
    """Whether the first row holds units such as `kg`: words above numbers, for no known id."""
    columns = schema.columns
    if len(schema.table) < 3 or known.encode([columns[key][0] or "?"])[0] != UNKNOWN:
        return False
    numeric = [columns[at] for at in schema.all_of("feature") if are_numbers(columns[at].examples)]
    firsts = cleaned(pd.Series([cells[0] for cells in numeric], dtype="str"))
    return len(firsts) > 0 and not any(are_numbers([text]) for text in firsts)


def _encoded(
    parts: Sequence[_Part], side: str, n_ids: int
) -> tuple[list[csr_array], list[Column], str]:
    """A table that came in `parts`: each column's matrix, text and vectors, and a description."""
    schema, blocks = parts[0][0], {}
    known, formats = schema.known.ids(side), (schema.options.decimal, schema.options.date_order)

    def by_name(one: Schema) -> list[int]:
        return sorted(one.all_of("feature"), key=lambda at: plain(one.name_of(at)))

    frame = pd.concat(texts[by_name(one)].set_axis(by_name(schema), axis=1) for one, texts in parts)
    kept = _vector_columns(schema, frame, n_ids)
    in_vectors = {at for run in kept for at in run}
    for at in schema.all_of("feature"):
        name = schema.name_of(at)
        if at in in_vectors:
            blocks[at] = csr_array((n_ids, 0))
            continue
        is_category = schema.columns[at].is_category or ":token" in name
        is_category |= plain(name) in _FEATURE_NAMES
        cells = merge_rows_by_id(frame[at], *formats, is_category=is_category)
        blocks[at] = encode_column(cells, n_ids, *formats)
        if not is_category and (text := _text_column(name, frame[at], n_ids, schema.options)):
            kept[at,] = text
    used = {at for run in kept for at in run} | {at for at in blocks if blocks[at].shape[1]}
    unused = [schema.table.title(at) for at in blocks if at not in used]
    n_known = np.count_nonzero(frame.index.unique() < len(known))
    description = (
        f"{' and '.join(one.table.name for one, _ in parts)}: {len(frame):,} rows, joined on "
        f"{schema.table.title(schema.all_of(side)[0])}, for {n_known:,} of {len(known):,} known "
        f"{side}s"
    )
    n_features = sum(block.shape[1] for block in blocks.values())
    if n_features or unused:
        n_giving = sum(block.shape[1] > 0 for block in blocks.values())
        description += f"; {n_features:,} features from {n_giving} of {len(blocks)} columns"
    if unused:
        more = ", ..." if len(unused) > _MOST_NAMED else ""
        description += f" (none from {', '.join(unused[:_MOST_NAMED])}{more})"
    for run, column in kept.items():
        titles = " to ".join(map(schema.table.title, dict.fromkeys([run[0], run[-1]])))
        held = "text" if column.vectors is None else f"vectors of {column.vectors.shape[1]:,}"
        description += f"; {held} in {titles}"
    return list(blocks.values()), list(kept.values()), description


def _vector_columns(
    schema: Schema, frame: pd.DataFrame, n_ids: int
) -> dict[tuple[int, ...], Column]:
    """The table's vectors by code, under the positions of the columns that hold them."""
    names = {at: schema.name_of(at) or str(at) for at in schema.all_of("feature")}
    tables: dict[tuple[int, ...], Floats] = {}
    for at, name in names.items():
        if not schema.columns[at].holds_numbers and holds_vectors(name, frame[at]):
            tables[at,] = vector_column(name, pd.Categorical(frame[at])).row_vectors()
    for run in numbered_runs(names):
        number = find_format(cleaned(frame[run[0]][:_JUDGED_ROWS]), schema.options.decimal)
        if number.kind != "number":
            continue
        table = np.column_stack([as_numbers(frame[at].str.strip(), number) for at in run])
        if are_one_vector(names[run[0]], table) and _are_complete(table, schema, run):
            tables[tuple(run)] = table.astype(np.float32)
    columns = {}
    for held_in, vectors in tables.items():
        means = pd.DataFrame(vectors, frame.index).dropna().groupby(level=0).mean()
        rows = means.index.get_indexer(pd.RangeIndex(n_ids))
        if (column := column_of(means.to_numpy(np.float32), rows)).labels.categories.size > 1:
            columns[held_in] = column
    return columns


def _are_complete(table: Doubles, schema: Schema, run: list[int]) -> bool:
    """Whether each row has all its numbers or none. Measurements may have gaps, but no `emb_`."""
    lengths = np.isfinite(table).sum(axis=1)
    short = lengths[(lengths > 0) & (lengths < len(run))]
    if len(short) and is_vector_name(schema.name_of(run[0])):
        raise InputError(
            f"The vectors of {schema.table.name}, from {schema.table.title(run[0])} to "
            f"{schema.table.title(run[-1])}, are of unequal length: one has {short[0]:,} of the "
            f"{len(run):,} numbers. Give all the same length, and leave a missing one empty."
        )
    return not len(short)


def _text_column(name: str, cells: pd.Series, n_ids: int, options: ReadOptions) -> Column | None:
    """The column by code, if it is free text. An id's several texts are joined."""
    some = cells[:: 1 + len(cells) // _JUDGED_ROWS]
    if format_of_column(name, RawColumn(pd.Categorical(some)), options).kind != "text":
        return None
    if not cells.index.is_unique:
        cells = cleaned(cells).groupby(level=0).agg(lambda texts: " ".join(sorted({*texts})))
    return as_column(RawColumn(pd.Categorical(cells.reindex(range(n_ids)))), CellFormat("text"))


_ROW_NUMBER_NAMES = ("position", "pos", "no", "nr", "n", "sno", "srno", "serial", "rank", "line")


_MEASURES = "(rank|ranking|popularity|price|year|^age|^count)$"


def _find_key(schema: Schema, side: str) -> None:
    """Assign the id column: the one that is named for the ids, or else the one that holds them."""
    table, other_side = schema.table, "item" if side == "user" else "user"
    # A vague name such as `col` may mean something else here than in the training file.
    hints = {
        n: e
        for n, e in hints_from_training(schema.known).items()
        if (meaning_of(n) or ("", 0))[1] < 2
    }
    claims = claims_of(schema, hints)
    numbering = [
        at
        for at, name in enumerate(table.header or ())
        if is_index_name(name)
        or (plain(name) in _ROW_NUMBER_NAMES and table.columns[at].counts_rows())
    ]
    found = _count_known_ids(schema, side, numbering)
    named = [claim for claim in claims.get(side, ()) if claim.doubt <= 1]
    named = [claim for claim in named if claim.doubt <= 0 or claim.at in found]
    if named:
        key, why = named[0].at, named[0].why
    else:
        key, why = _holding_ids(schema, side, found, numbering), f"it holds known {side}s"
    if not named and re.search(_MEASURES, plain(schema.name_of(key))):
        raise InputError(
            f"{table.name} has no column that is named for the {side}s, and {table.title(key)} "
            f"may match their ids by chance. Add the ids, or give --columns {side}=NAME."
        )
    if any(claim.at == key and claim.doubt < 4 for claim in claims.get(other_side, ())):
        raise InputError(
            f"{table.name} was given as --{side}-features, but its ids are {table.title(key)}. "
            f"Did you mean --{other_side}-features?"
        )
    if not table.header and table.columns[0].counts_rows():
        numbering = [0]
    for at in numbering:
        schema.assign(at, "index", "it numbers the rows")
    for claim in claims.get("-", ()):
        schema.assign(claim.at, "-", claim.why)
    schema.assign(key, side, why)
    for at in schema.free():
        schema.assign(at, "feature", f"it describes the {side}")


def _holding_ids(schema: Schema, side: str, found: dict[int, int], numbering: list[int]) -> int:
    """The column that holds the most known ids. `found` has each column's count."""
    columns = schema.columns
    # Row numbers match many numeric ids by chance, so their matches count half.
    numbering = [at for at in numbering if _may_be_row_numbers(columns[at])]
    best = max((n / 2 if at in numbering else n for at, n in found.items()), default=0)
    rivals = [at for at, n in found.items() if n >= 0.8 * best]
    rivals = [at for at in rivals if not re.search(_MEASURES, plain(schema.name_of(at)))] or rivals
    rivals = [at for at in rivals if at not in numbering] or rivals
    rivals = rivals or [next((at for at in range(len(columns)) if at not in numbering), 0)]
    meanings = {at: meant_by(schema.name_of(at)) for at in rivals}
    key, *others = sorted(rivals, key=lambda at: (meanings[at] != side, meanings[at] != "id"))
    if columns[key].counts_rows() and meanings[key] != side:
        for at in others:
            name = schema.name_of(at)
            is_an_id = is_id_name(name) or plain(name).endswith(("ref", "key", "code"))
            if is_an_id and columns[at].is_unique and not columns[at].counts_rows():
                raise InputError(
                    f"{schema.table.name}: cannot tell whether {schema.table.title(key)} or "
                    f"{schema.table.title(at)} holds the {side}s. Give --columns {side}=NAME."
                )
    return key


def _may_be_row_numbers(cells: Cells) -> bool:
    """Whether an index may only count rows. One of text or large numbers was set on purpose."""
    return not cells.examples or any(
        t.isdecimal() and float(t) <= len(cells) for t in cells.examples
    )


def _count_known_ids(schema: Schema, side: str, numbering: list[int]) -> dict[int, int]:
    """How many known ids each plausible column holds. A few may match by chance, as ages do."""
    columns = dict(enumerate(schema.columns))
    first = next((at for at in columns if at not in numbering), 0)
    enough = min(0.9 * len(schema.table), len(columns[first].distinct))
    found = {}
    for at, cells in columns.items():
        if len(cells.distinct) >= enough and np.mean([*map(len, cells.examples), 0]) < 200:
            texts = cells.distinct.to_pylist()
            n_found = round(schema.known.share(side, texts) * len(texts))
            if n_found and (
                at <= first or 2 * n_found >= min(len(texts), len(schema.known.ids(side)))
            ):
                found[at] = n_found
    return found
