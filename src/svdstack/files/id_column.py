"""A column of ids: keeping it small, and noticing when a spreadsheet has damaged it."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.errors import InputError
from svdstack.files.tables.sheet import Batch, Text, shown
from svdstack.files.values import GROUPED_INTEGER, first_row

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
