"""Reading a table of user or item features, and finding the column to join it on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from svdstack.errors import InputError
from svdstack.features.cells import as_numbers, cleaned, find_reading, members_of
from svdstack.features.ids import UNKNOWN, IdMap
from svdstack.features.ratings import SideFeatures
from svdstack.features.side_features import encode_features
from svdstack.io.column_flags import given_names
from svdstack.io.formats.sheet import Sheet, shown
from svdstack.io.formats.sources import Source, open_sheet
from svdstack.io.id_checks import misspelling
from svdstack.io.id_column import check_id_text
from svdstack.io.names import is_index_name, meaning_of, plain
from svdstack.io.options import ReadOptions
from svdstack.memory import available_memory, check_room

_ROW_NUMBER_NAMES = ("position", "pos", "no", "nr", "n", "sno", "srno", "serial", "rank", "line")
_FEATURE_NAMES = ("col", "feature", "featureid")
"""Of the middle column in a table of triples."""
_ROWS_OF_A_LONG_TABLE = 1.5
"""From this many rows for each id on, a number that varies is a code, such as a tag's."""


@dataclass(frozen=True, eq=False)
class FeatureTable:
    ids: IdMap
    """The known ids, then those that only this table has."""
    features: SideFeatures
    description: str
    mismatch: str | None
    """Why its ids do not seem to be the known ones, if they do not."""
    doubt: str | None


def read_feature_table(
    source: Source, side: str, known: IdMap, options: ReadOptions, names: Mapping[str, str]
) -> FeatureTable:
    """`side` is user or item, and `names` says what the training file's header stands for."""
    sheet = open_sheet(_with_index(source), f"{side} features", options)
    header = sheet.header or tuple(f"column {at + 1}" for at in range(sheet.width))
    frame = _read_text(sheet)
    for at, kind in sheet.kinds.items():
        if kind == "number" and options.decimal == ",":
            frame[at] = frame[at].str.replace(".", ",")
    # A name such as `col` says nothing about another file.
    names = {name: what for name, what in names.items() if (meaning_of(name) or ("", 0))[1] < 2}
    names |= given_names(options.columns, "--columns")
    candidates = {at: _ids(frame[at], sheet, at, known) for at in range(sheet.width)}
    numbering = [at for at, name in enumerate(header) if _numbers_rows(name, frame[at])]
    key, doubt = _find_key(replace(sheet, header=header), candidates, numbering, side, known, names)
    if (frame[key] == "").any() or not frame[key].iloc[-1].isdigit():
        for batch in sheet.batches():
            check_id_text(batch, side, batch.column(key))
    others = [at for at in candidates if at != key and at not in numbering]
    if not others:
        raise InputError(f"{sheet.name} needs an id column and at least one more.")

    ids, codes = known.extend(candidates[key])
    present = pd.unique(codes)
    columns = {key: pd.Series(ids.decode(present), present)}
    for at in others:
        is_category = sheet.kinds.get(at) == "category" or ":token" in header[at]
        is_category |= plain(header[at]) in _FEATURE_NAMES
        cells = frame[at].set_axis(codes)
        if header[at].endswith(":token_seq"):
            cells = cells.str.replace(" ", "|")
        columns[at] = _one_for_each_id(cells, options, is_category=is_category).reindex(present)
    features = encode_features(pd.DataFrame(columns), ids, options.decimal, options.date_order)

    n_known = np.count_nonzero(present < len(known))
    mismatch = misspelling(sheet.name, side, ids.decode(present), known)
    if not (n_known or mismatch):
        mismatch = (
            f"No {side} of {sheet.name} is in the training file. Its ids were taken from "
            f"{shown(header[key])}, and no other column holds them."
        )
    description = (
        f"{sheet.name}: {len(frame):,} rows, joined on {shown(header[key])}, for {n_known:,} of "
        f"{len(known):,} known {side}s; {len(features.groups):,} features from "
        f"{len(set(features.groups))} of {len(others)} columns"
    )
    return FeatureTable(ids, features, description, mismatch, doubt)


def _with_index(source: Source) -> Source:
    """A DataFrame's ids may be in an index that has no name."""
    if not isinstance(source, pd.DataFrame) or source.index.names != [None]:
        return source
    if source.index.equals(pd.RangeIndex(len(source))) or not any(
        isinstance(n, str) for n in source
    ):
        return source
    return source.reset_index(names="", allow_duplicates=True)


def _read_text(sheet: Sheet) -> pd.DataFrame:
    pieces, room = [], available_memory()
    for batch in sheet.batches():
        cells = [batch.column(at) for at in range(sheet.width)]
        pieces.append(pa.table(cells, [str(at) for at in range(sheet.width)]))
        check_room(sheet.name, 4 * sum(piece.nbytes for piece in pieces) / batch.progress, room)
    frame: pd.DataFrame = pa.concat_tables(pieces).to_pandas()
    return frame.astype("str").where(frame.notna()).set_axis(range(sheet.width), axis="columns")


def _ids(cells: pd.Series, sheet: Sheet, at: int, known: IdMap) -> pd.Series:
    return (
        pd.Series(known.with_zeros(pd.Index(cells))) if sheet.kinds.get(at) == "number" else cells
    )


def _find_key(
    sheet: Sheet,
    columns: dict[int, pd.Series],
    numbering: list[int],
    side: str,
    known: IdMap,
    names: Mapping[str, str],
) -> tuple[int, str | None]:
    """The column that is named for the ids or else holds them, and any doubt about that."""
    header = sheet.header or ()
    claims = [
        (names[plain(name)], 0) if plain(name) in names else meaning_of(name) or ("", 9)
        for name in header
    ]
    for at, claim in enumerate(claims):
        if claim == (side, 0) or plain(header[at]) == side:
            return at, None
    found = _count_known_ids(columns, known, numbering)
    # Row numbers match many numeric ids by chance, so they give way to any fair rival.
    best = max((n / 2 if at in numbering else n for at, n in found.items()), default=0)
    rivals = [at for at, n in found.items() if n >= 0.8 * best]
    rivals = [at for at in rivals if at not in numbering] or rivals
    rivals = rivals or [next((at for at in columns if at not in numbering), 0)]
    counters = [at for at in rivals if _counts_rows(columns[at])]
    key, *others = sorted(rivals, key=lambda at: (claims[at][0] != side, claims[at][0] != "id"))

    other_side = "item" if side == "user" else "user"
    if claims[key][0] == other_side and claims[key][1] < 2:
        raise InputError(
            f"{sheet.name} was given as --{side}-features, but its ids are "
            f"{shown(header[key])}. Did you mean --{other_side}-features?"
        )
    others = [at for at in others if at not in counters and columns[at].is_unique]
    if key not in counters or not others or claims[key][0] == side:
        return key, None
    return key, (
        f"{sheet.name} is joined on {shown(header[key])}, which may only number the rows, since "
        f"{shown(header[others[0]])} holds the {side}s' ids too. Name the right one {side!r}."
    )


def _count_known_ids(
    columns: dict[int, pd.Series], known: IdMap, numbering: list[int]
) -> dict[int, int]:
    """For each column that may be the ids. An age may match some of them by chance."""
    distinct = {at: cells[cells != ""].drop_duplicates() for at, cells in columns.items()}
    first = next((at for at in columns if at not in numbering), 0)
    enough = min(0.9 * len(columns[first]), len(distinct[first]))
    found = {}
    for at, values in distinct.items():
        n_found = np.count_nonzero(known.encode(values) != UNKNOWN) if len(values) >= enough else 0
        if n_found and (at <= first or 2 * n_found >= min(len(values), len(known))):
            found[at] = int(n_found)
    return found


def _numbers_rows(name: str, cells: pd.Series) -> bool:
    return is_index_name(name) or (plain(name) in _ROW_NUMBER_NAMES and _counts_rows(cells))


def _counts_rows(cells: pd.Series) -> bool:
    return any((cells == (np.arange(len(cells)) + start).astype(str)).all() for start in (0, 1))


def _one_for_each_id(cells: pd.Series, options: ReadOptions, *, is_category: bool) -> pd.Series:
    """`cells` is indexed by code. An id's several values become a list, or numbers their mean."""
    if not cells.index.is_unique:
        is_long = len(cells) >= _ROWS_OF_A_LONG_TABLE * cells.index.nunique()
        cells = cleaned(cells)
        cells = cells[~pd.MultiIndex.from_arrays([cells.index, cells]).duplicated()]
    if not cells.index.is_unique:
        reading = find_reading(cells, options.decimal, options.date_order)
        if reading.kind in ("number", "date") and not is_category:
            numbers = pd.Series(as_numbers(cells, reading), cells.index)
            if reading.kind == "date" or not is_long or (numbers % 1 > 0).any():
                return numbers.groupby(level=0).mean()
        members = members_of(cells, reading.mark if reading.kind == "list" else "|")
        cells = members.groupby(level=0).agg("|".join)
    return cells.astype("category") if is_category else cells
