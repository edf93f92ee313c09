"""Reading a file of user or item features."""

import re

import pandas as pd
import pyarrow as pa

from svdstack.errors import InputError
from svdstack.features.ids import IdMap
from svdstack.files.id_column import check_id_text
from svdstack.files.names import meaning_of
from svdstack.files.options import ReadOptions
from svdstack.files.tables.sheet import shown
from svdstack.files.tables.sources import Source, open_sheet


def read_feature_table(source: Source, side: str, options: ReadOptions) -> tuple[pd.DataFrame, str]:
    """The features as text with the id first, and the source's name. `side` is user or item."""
    sheet = open_sheet(source, f"{side} features", options)
    names = sheet.header or tuple(f"column {at + 1}" for at in range(sheet.width))
    meanings = [(meaning_of(name) or ("",))[0] for name in names]
    id_column = next((meanings.index(what) for what in (side, "id") if what in meanings), 0)
    other_side = "item" if side == "user" else "user"
    if meanings[id_column] == other_side:
        raise InputError(
            f"{sheet.name} was given as --{side}-features, but its ids are "
            f"{shown(names[id_column])}. Did you mean --{other_side}-features?"
        )
    # A column with no name is the index that pandas writes.
    others = [at for at, name in enumerate(names) if not re.fullmatch(r"|Unnamed: \d+", name)]
    kept = [id_column, *(at for at in others if at != id_column)]
    if len(kept) < 2:
        raise InputError(f"{sheet.name} needs an id column and at least one more.")
    pieces = []
    for batch in sheet.batches():
        check_id_text(batch, side, batch.column(id_column))
        pieces.append(pa.table([batch.column(at) for at in kept], [str(at) for at in kept]))
    frame: pd.DataFrame = pa.concat_tables(pieces).to_pandas()
    if isinstance(source, pd.DataFrame) and source.shape[1] == sheet.width:
        categorical = [at for at in kept[1:] if source.dtypes.iloc[at] == "category"]
        frame = frame.astype({str(at): "category" for at in categorical})
    frame = frame.drop_duplicates().set_axis([names[at] for at in kept], axis="columns")
    repeated = pd.Series(IdMap().extend(frame.iloc[:, 0])[1]).duplicated().to_numpy()
    if repeated.any():
        raise InputError(
            f"{sheet.name} has different rows for the {side} "
            f"{shown(frame.iloc[int(repeated.argmax()), 0])}. Keep one row for each {side}, "
            "with the id first; a cell may hold several values, as a|b."
        )
    return frame, sheet.name
