"""What a column of text holds: numbers, dates, lists or categories.

Side tables and context are read by these same rules. Each function takes a Series of text.
"""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from svdstack.arrays import Doubles
from svdstack.data.columns import ColumnKind
from svdstack.data.times import DATE_START, find_date_order, parse_dates

# Chinese characters, Bopomofo and Yi, and Korean, which joins its particles to its words.
_SYLLABLES = (
    "\u3005-\u3007\u3100-\u312f\u3400-\u9fff\ua000-\ua48f\uac00-\ud7a3\uf900-\ufaff"
    "\U00020000-\U0003ffff"
)
_KANA = "\u3041-\u30ff\u31f0-\u31ff"
# Thai and Lao, Burmese, Khmer, the Tai scripts, Balinese and Javanese.
_LETTERS = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u1b00-\u1b7f\ua980-\ua9df"
)
UNSPACED = _SYLLABLES + _KANA + _LETTERS
"""The characters of scripts that put no spaces between words, for a regular expression."""


def unspaced_length(texts: pd.Series) -> float:
    """The mean length of the text in those scripts. A kana or a letter counts as a fraction."""
    worth = {_SYLLABLES: 1, _KANA: 1 / 2, _LETTERS: 1 / 3}
    return float(sum(share * texts.str.count(f"[{s}]").mean() for s, share in worth.items()))


MISSING = (
    "",
    "na",
    "n/a",
    "nan",
    "null",
    "#n/a",
    "?",
    "-",
    "<na>",
    "\\n",
    "inf",
    "#div/0!",
    "#value!",
    "#ref!",
)
GROUPED = r"^[-+]?[1-9][0-9]{{0,2}}(\{0}[0-9]{{3}})+(\{1}[0-9]*)?$"
"""A pattern for numbers such as 1,200.5. Format it with the thousands and the decimal mark."""
_PLAIN_NUMBER = r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"
_BRACKETED = r"^[\[({](.*)[\])}]$"
_MOSTLY = 0.95
_LARGEST = 1e38
"""About the largest float32. A larger number is taken for a missing value."""
_JUDGED = 20_000


class CellFormat(NamedTuple):
    """What a column's cells hold, and how that is written."""

    kind: ColumnKind
    mark: str = ""
    """A number's decimal mark, a date's order, or what separates a list's members."""


def cleaned(text: pd.Series) -> pd.Series:
    """The text normalised and trimmed, without the cells that stand for missing values."""
    text = text.dropna().astype("str").str.normalize("NFKC").str.strip()
    return text[~text.str.lower().isin(MISSING)]


def spelling_key(text: pd.Series) -> pd.Series:
    """A category's text without its case, its spacing and any final punctuation."""
    return (
        text.str.replace(r"[\s_]+", " ", regex=True)
        .str.replace(r"(\w)[.,;:!]$", r"\1", regex=True)
        .str.lower()
    )


def one_spelling(text: pd.Series, counts: NDArray[np.intp] | int = 1) -> pd.Series:
    """Give categories that differ only in spelling their commonest one. `counts` weighs rows."""
    rows = pd.DataFrame(
        {"key": spelling_key(text).to_numpy(), "text": text.to_numpy(), "n": counts}
    )
    totals = rows.groupby(["key", "text"])["n"].sum().sort_values(ascending=False, kind="stable")
    best = totals.reset_index().drop_duplicates("key").set_index("key")["text"]
    return text if len(best) == len(totals) else rows["key"].map(best).set_axis(text.index)


def find_format(
    text: pd.Series, decimal: str | None = None, date_order: str | None = None
) -> CellFormat:
    """Detect numbers, dates or lists in `cleaned` text. Anything else is a category."""
    if text.str.match(DATE_START).mean() > _MOSTLY:
        order = date_order or find_date_order(_arrow(text)) or ""
        if np.isfinite(as_numbers(text, CellFormat("date", order))).mean() > _MOSTLY:
            return CellFormat("date", order)
    # A leading zero marks a code, such as a postcode, and not a quantity.
    if len(text) and not text.str.fullmatch(r"0\d+").any():
        cell_format = CellFormat("number", decimal or _decimal_mark(_bare(text)))
        are_numbers = np.isfinite(as_numbers(text, cell_format))
        # However often it occurs, a word such as `unknown` among many numbers is a gap.
        has_gaps = text[~are_numbers].nunique() <= 2 and text[are_numbers].nunique() > 10
        if are_numbers.mean() > _MOSTLY or has_gaps:
            return cell_format
    mark = list_mark(text)
    return CellFormat("list", mark) if mark else CellFormat("category")


def as_numbers(text: pd.Series, cell_format: CellFormat) -> Doubles:
    """Parse numbers, or dates as seconds. Any other cell becomes NaN."""
    if cell_format.kind == "date":
        return parse_dates(_arrow(text), cell_format.mark or None)
    numbers = with_decimal_mark(_arrow(_bare(text)), cell_format.mark or ".")
    return np.where(np.abs(numbers) < _LARGEST, numbers, np.nan)


def with_decimal_mark(text: pa.Array, mark: str) -> Doubles:
    """Parse numbers with this decimal mark. The other mark may separate the thousands."""
    thousands = "." if mark == "," else ","
    grouped = pc.match_substring_regex(text, GROUPED.format(thousands, mark))
    text = pc.if_else(grouped, pc.replace_substring(text, thousands, ""), text)
    return as_floats(pc.replace_substring(text, mark, "."))


def as_floats(text: pa.Array) -> Doubles:
    """Parse plain numbers. Any other text becomes NaN."""
    text = pc.replace_substring(text, "−", "-")
    text = pc.if_else(pc.match_substring_regex(text, _PLAIN_NUMBER), text, "nan")
    return np.array(text.cast(pa.float64()))


def members_of(text: pd.Series, mark: str) -> pd.Series:
    """A row for each member of each list, with its cell's index."""
    if mark != "|":
        text = text.str.replace(_BRACKETED, r"\1", regex=True)
        text = text.str.replace(r"""(['"]) +(['"])""", rf"\1{mark}\2", regex=True)
    members = text.str.replace(mark, "|").str.split("|").explode().astype("str").str.strip()
    if mark != "|":
        members = members.str.strip("'\"")
    return members[members != ""]


def list_mark(text: pd.Series) -> str:
    """What separates the members of the cells, or "" if the cells are not lists."""
    cells = text.drop_duplicates()
    has_bars = cells.str.contains("|", regex=False)
    if has_bars.any():
        return "|"
    cells = cells[:_JUDGED]
    if cells.str.match(_BRACKETED).mean() > _MOSTLY:
        return "," if cells.str.contains("[,'\"]").any() else " "
    for mark in ";,":
        # The comma of 1,000 separates nothing.
        if cells.str.replace(r"(\d),(\d{3})\b", r"\1\2", regex=True).str.contains(mark).any():
            counts = members_of(cells, mark).value_counts()
            if (counts > 1).sum() > 1 and counts[counts > 1].sum() >= 0.5 * counts.sum():
                return mark
    # Titles, names and prose have spaces too, but most of their words occur only once.
    counts = members_of(cells, " ").value_counts()
    are_words = not counts.index.isin(["-", "–", "&", "to"]).any()
    is_list = are_words and counts.sum() > len(cells) and (counts == 1).mean() <= 1 / 3
    return " " if is_list else ""


def _arrow(text: pd.Series) -> pa.Array:
    return pa.chunked_array(pa.array(text, pa.string())).combine_chunks()


def _bare(text: pd.Series) -> pd.Series:
    """Numbers without a currency, a per cent sign, or the spaces and apostrophes of 1 200."""
    text = text.str.replace(r"^[$€£¥] ?| ?[$€£%]$", "", regex=True)
    spaced = text.str.match(r"[-+]?[1-9]\d{0,2}([ ']\d{3})+([.,]\d*)?$")
    return text.mask(spaced, text.str.replace("[ ']", "", regex=True))


def _decimal_mark(text: pd.Series) -> str:
    """The mark under which more cells parse. In a tie, 1.200 beside 650 is taken for 1200."""
    could_be = {
        mark: text.str.fullmatch(rf"[-+]?\d*{re.escape(mark)}\d+")
        | text.str.match(GROUPED.format(thousands, mark))
        for mark, thousands in (".,", ",.")
    }
    by_point, by_comma = could_be["."].sum(), could_be[","].sum()
    if by_point != by_comma:
        return "." if by_point > by_comma else ","
    marked = text.str.contains(r"\.")
    plain = pd.to_numeric(text[~could_be["."]], errors="coerce").abs()
    points_group = marked.any() and could_be[","][marked].all() and 100 <= plain.max() < 1000
    return "," if points_group else "."
