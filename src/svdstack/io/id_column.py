"""A column of ids: keeping it small, and noticing when a spreadsheet has damaged it."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.errors import InputError
from svdstack.io.columns import Columns
from svdstack.io.formats.sheet import Batch, Sheet, Text, shown
from svdstack.io.options import Role
from svdstack.io.values import GROUPED_INTEGER, first_row

_SUMMARY_WORD = re.compile(r"(grand )?totals?:?|sum|average|mean|count", re.IGNORECASE)
_ROUNDED_OR_LOST = r"^(\d([.,]\d+)?[eE]\+\d+|#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!))$"


class IdColumn:
    """Text that arrives in pieces and is kept as four bytes a row."""

    def __init__(self) -> None:
        self.labels = pa.array([], pa.large_string())
        self.codes = bytearray()
        self.waiting: list[Text] = []

    def add(self, text: Text) -> None:
        self.waiting.append(text.cast(pa.large_string()))
        # Each merge hashes the known labels again, so wait until that is a small part of it.
        if sum(map(len, self.waiting)) >= 4 * len(self.labels):
            self._merge()

    def finish(self) -> pd.Categorical:
        self._merge()
        labels = pd.Index(self.labels.to_pandas(), dtype="str")
        return pd.Categorical.from_codes(
            np.frombuffer(self.codes, np.int32), labels, validate=False
        )

    def _merge(self) -> None:
        encoded = pa.concat_arrays([self.labels, *self.waiting]).dictionary_encode()
        self.codes.extend(encoded.indices[len(self.labels) :].to_numpy().data)
        self.labels, self.waiting = encoded.dictionary, []


def ids_in(batch: Batch, sheet: Sheet, columns: Columns, role: Role) -> dict[str, Text]:
    """The text of the user, the item and any row's own id, checked."""
    at = columns.at
    wanted = ("user", "item") if role in ("train", "history") else ("user", "item", "id")
    piece = {what: batch.column(at[what]) for what in wanted if what in at}
    if columns.compound:
        column, pattern = columns.compound
        halves = pc.extract_regex(batch.column(column), pattern)
        if (row := first_row(halves.is_null())) is not None:
            value = shown(batch.column(column)[row].as_py())
            raise batch.error(row, f"{value} is not a user and an item like the ids above it.")
        sides = ("item", "user") if columns.item_first else ("user", "item")
        piece |= dict(zip(sides, halves.flatten(), strict=True))
    for what, text in piece.items():
        if what != "id" or "user" not in piece:
            check_id_text(batch, what, text)
            # In training, a second header is found at no cost, as a bad rating.
            if what in at and not (role == "train" and "rating" in at):
                _check_for_header(batch, sheet.header or (), at, what)
    return piece


def _check_for_header(
    batch: Batch, header: Sequence[str], at: Mapping[str, int], what: str
) -> None:
    row = pc.index(batch.column(at[what]), header[at[what]]).as_py() if header else -1
    if row >= 0 and all(batch.column(n)[row].as_py() == header[n] for n in at.values()):
        raise batch.error(row, "the header stands here again. Remove this line.")


def check_id_text(batch: Batch, what: str, text: Text) -> None:
    if pc.min(pc.binary_length(text)).as_py() == 0:
        row = pc.index(text, "").as_py()
        raise batch.error(row, f"the {what} is empty. Fill it in or remove the row.")
    last = text[-1].as_py()
    if _SUMMARY_WORD.fullmatch(last) and pc.all(pc.utf8_is_digit(text[:-1])).as_py():
        raise batch.error(len(text) - 1, f"{shown(last)} starts a row of totals. Remove it.")


def check_labels(name: str, ids: pd.Categorical) -> None:
    labels = pa.array(ids.categories)
    row = first_row(pc.match_substring_regex(labels, _ROUNDED_OR_LOST))
    grouped = pc.match_substring_regex(labels, GROUPED_INTEGER)
    if row is None and pc.all(pc.or_(grouped, pc.utf8_is_digit(labels))).as_py():
        row = first_row(grouped)
    if row is not None:
        raise InputError(
            f"{name}: the id {shown(labels[row].as_py())} looks rounded, reformatted or lost by a "
            "spreadsheet. Use the original file, or save the ids as text."
        )
