"""Columns of ids: undoing what saving did to them, and splitting cells that hold lists."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.arrays import Mask
from svdstack.data.ids import UNKNOWN, IdMap, comparable
from svdstack.errors import InputError
from svdstack.io.cells import Cells, as_categorical
from svdstack.io.formats import Text, shown
from svdstack.io.formats.typed import are_whole
from svdstack.io.names import meant_by
from svdstack.io.table import RawTable

GROUPED_INTEGER = "^[1-9][0-9]{0,2}([,. \u00a0\u202f][0-9]{3})+$"
_SUMMARY = (
    r"(?i)((grand |sub)?totals?|sum|average|avg|mean|median|count|all|overall"
    r"|summe|gesamt|mittelwert|moyenne|promedio|合计|总计|合計)(:| \(.*\)| all)?"
)
_WITH_EXPONENT = r"^\d([.,]\d+)?[eE]\+\d+$"
_LOST = r"^#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!)$"
_PLAIN = r"^([\w-]+|[A-Za-z][\w :-]*)$"
"""Matches ids that show no kind of damage, so that one pass spares them the search for each."""
_PRINTED = r"^(?:[\w.]*[(\[]|b?')+(.*?)[',)\]]+$"
"""Matches an id inside a Python repr, such as `b'7'`, `tensor(7)` or `(7,)`."""
_FEWEST_NEAR_MISSES = 3

# The ways in which saving a file may change every id in a column. `has_any_like` ignores them all.
_CHANGES: tuple[Callable[[pd.Index], pd.Index], ...] = (
    lambda ids: ids.str.replace(r"^0+(\d+)$", r"\1", regex=True),
    lambda ids: ids.str.lower(),
    lambda ids: ids.str.upper(),
    lambda ids: ids.str.normalize("NFC"),
)


def read_ids(cells: Cells, what: str, table: RawTable) -> pd.Categorical:
    """A column of `table` as ids. Any that a spreadsheet or a float type damaged are refused."""
    labels, codes = cells.encoded()

    def refuse(bad: pa.BooleanArray, problem: str) -> None:
        if bad.true_count and len(rows := np.flatnonzero(np.asarray(bad)[codes])):
            raise table.error(rows[0], problem.format(shown(labels[codes[rows[0]]].as_py())))

    refuse(pc.equal(labels, ""), f"the {what} is empty. Fill it in or remove the row.")
    if pa.types.is_integer(cells.values.type):
        return as_categorical(labels, codes)
    exact_below = 2.0 ** (53 if cells.values.type == pa.float64() else 24)
    if cells.holds_numbers and pc.max(pc.abs(cells.values)).as_py() >= exact_below:
        raise InputError(
            f"{table.name}: the {what} ids are floats, which round ids as long as these, so that "
            "different ones may have become one. Read them with dtype=str."
        )
    last = cells[-1] if len(cells) else ""
    if re.fullmatch(_SUMMARY, last) and len(cells) > 2 and np.sum(codes == codes[-1]) == 1:
        raise table.error(len(cells) - 1, f"{shown(last)} starts a row of totals. Remove it.")
    if pc.all(pc.match_substring_regex(labels, _PLAIN)).as_py():
        return as_categorical(labels, codes)
    nested = pc.match_substring_regex(labels, r"^\[.*, .*\]$")
    refuse(nested, f"the {what} {{}} is a list. Give each id a row of its own.")
    labels = _whole_numbers(pc.replace_substring_regex(labels, r'^="(.+)"$', r"\1"))
    damaged = pc.match_substring_regex(labels, f"{_WITH_EXPONENT}|{_LOST}")
    grouped = pc.match_substring_regex(labels, GROUPED_INTEGER)
    if pc.all(pc.or_(grouped, pc.utf8_is_digit(labels))).as_py():
        damaged = grouped
    problem = "the id {} looks rounded, reformatted or lost by a spreadsheet."
    refuse(damaged, f"{problem} Use the original file, or save the ids as text.")
    return as_categorical(labels, codes)


def _whole_numbers(labels: Text) -> Text:
    """Rewrite `7.0`, NumPy's `7.000000000000000000e+00` and R's `1e+05` as plain integers."""
    whole = r"^-?(0|[1-9]\d*)[.,](0|00|0{4,})$"
    if pc.all(pc.match_substring_regex(labels, r"^\d+\.000$")).as_py():
        whole = r"^\d+\.000$"  # Among other ids, 1.000 would be a thousand.
    in_full = "|".join(rf"^\d\.\d{{{power},}}e\+{power:02}$" for power in range(16))
    exact = pc.match_substring_regex(labels, rf"{whole}|{in_full}|^\d(\.\d\d?)?e\+0\d$")
    if not exact.true_count or not pc.all(pc.or_(exact, pc.utf8_is_digit(labels))).as_py():
        return labels
    if pc.all(pc.match_substring_regex(labels.filter(exact), whole)).as_py():
        return pc.replace_substring_regex(labels, r"[.,]0+$", "")
    numbers = pc.replace_substring(pc.if_else(exact, labels, "0"), ",", ".").cast(pa.float64())
    if not are_whole(numbers):
        return labels
    return pc.if_else(exact, numbers.cast(pa.int64()).cast(labels.type), labels)


def match_spelling(ids: pd.Categorical, known: IdMap, side: str, name: str) -> pd.Categorical:
    """Respell ids as the `known` ones, where saving a file changed their zeros or their case.

    Ids that are really new stay as they are. Ids that cannot be matched safely are refused.
    """
    labels = comparable(ids.categories)
    new = known.encode(labels) == UNKNOWN
    if not new.any() or not len(known):
        return ids
    if new.sum() < _FEWEST_NEAR_MISSES and not known.has_any_like(labels[new]):
        return ids  # One new user is not worth a pass over all the known ones.
    ours, respelt = comparable(known.labels), labels
    for change in _CHANGES:
        theirs, keys = change(labels), change(ours)
        if theirs.equals(labels) == keys.equals(ours) or not _are_in(theirs[new], keys).any():
            continue
        if (doubled := keys.duplicated(keep=False) & _are_in(keys, theirs[new])).any():
            first, second = ours[keys == keys[doubled][0]][:2]
            raise InputError(
                f"{name}: the {side} {shown(labels[theirs == keys[doubled][0]][0])} may be "
                f"{shown(first)} or {shown(second)}. Use the original files, or dtype=str."
            )
        twins = pd.Series(ours.to_numpy(), keys)[~keys.duplicated()].reindex(theirs)
        found = new & twins.notna().to_numpy() & ~_are_in(pd.Index(twins), labels)
        respelt, new = respelt.where(~found, twins.to_numpy()), new & ~found
        if change is _CHANGES[0] and len(widths := {*ours[ours.str.isdigit()].str.len()}) == 1:
            padded = respelt.str.zfill(widths.pop())  # New ids have lost their zeros too.
            respelt = respelt.where(~(new & respelt.str.isdigit() & theirs.equals(labels)), padded)
    _refuse_near_misses(labels[new], ours[~_are_in(ours, respelt)], new.all(), side, name)
    if respelt is labels:
        return ids
    return as_categorical(pa.array(respelt.to_numpy(object), pa.large_string()), ids.codes)


def _are_in(ids: pd.Index, others: pd.Index) -> Mask:
    """`ids.isin(others)`, which in pandas is a Python loop over the `others`."""
    ours, theirs = (pa.array(texts.astype("str"), pa.large_string()) for texts in (ids, others))
    return np.asarray(pc.is_in(ours, theirs, skip_nulls=True), bool)


def original_spelling(typed: pd.Categorical, known: pd.Categorical) -> pd.Categorical:
    """Of two spellings of the same ids, the one that has kept its zeros or its mixed case."""

    def kept(ids: pd.Categorical) -> tuple[int, bool]:
        text = "".join(ids.categories)
        return len(text), text not in (text.lower(), text.upper())

    return max(typed, known, key=kept)


def loose_keys(labels: pd.Index) -> pd.Index:
    """Ids without what saving may change: their case, leading zeros and number format."""
    plain = comparable(labels).str.normalize("NFKC").str.lower()
    plain = plain.str.replace(r"^(\d+),0+$", r"\1", regex=True)
    with_exponent = pd.Series(plain.where(plain.str.match(_WITH_EXPONENT)))
    numbers = pd.Index(pd.to_numeric(with_exponent, errors="coerce"))
    if numbers.notna().any():
        plain = plain.where(numbers.isna(), comparable(numbers.astype("str")))
    return plain.str.lstrip("0'")


def _refuse_near_misses(
    new: pd.Index, unmatched: pd.Index, all_new: bool, side: str, name: str
) -> None:
    """Refuse a column in which many of the new ids almost equal known ones."""
    if len(new) < _FEWEST_NEAR_MISSES or not len(unmatched):
        return
    ways = [(loose_keys(new), loose_keys(unmatched))]
    if all_new:
        ours, theirs = (ids.str.replace(_PRINTED, r"\1", regex=True) for ids in (unmatched, new))
        ways.append((theirs, ours))
        prefix = r"^[^\W\d]+[-_ ]?"
        added = re.match(prefix, new[0])
        if new.str.isdigit().all() or (added and meant_by(added[0]) == side):
            bare = [loose_keys(ids.str.replace(prefix, "", regex=True)) for ids in (new, unmatched)]
            if new.str.isdigit().all() != unmatched.str.isdigit().all():
                ways.append((bare[0], bare[1]))
    rounded = [ids.str.replace(r"^(\d{14})\d{2,}$", r"\1", regex=True) for ids in (new, unmatched)]
    if any(ids.str.fullmatch(r"\d{15}0+").mean() > 0.9 for ids in (new, unmatched)):
        ways.append((rounded[0], rounded[1]))
    for theirs, ours in ways:
        twins = np.flatnonzero(_are_in(theirs, ours))
        if len(twins) >= max(_FEWEST_NEAR_MISSES, len(new) / 3):
            twin = unmatched[ours == theirs[twins[0]]][0]
            raise InputError(
                f"{name}: {len(twins):,} {side} ids are almost, but not quite, those of the other "
                f"file, such as {new[twins[0]]!a} and {twin!a}. A spreadsheet or pandas may have "
                "changed them. Use the original files, or read them with dtype=str."
            )


MARKS = ("|", "\t", ",", ";", " ")
BRACKETED = r"(?s)^[\[({](.*)[\])}]$"
QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"


def split_cells(cells: Cells, mark: str) -> Cells:
    """Split each cell at `mark`, giving a column of lists."""
    labels, codes = cells.encoded()
    lists = _split(labels, mark)
    members = pc.utf8_trim_whitespace(lists.flatten())
    filled = pc.not_equal(members, "")
    rows = np.asarray(pc.list_parent_indices(lists).filter(filled))
    lengths = np.bincount(rows, minlength=len(labels))
    return replace(Cells.of(members.filter(filled)), lengths=lengths).take(codes)


def _split(text: Text, mark: str) -> pa.Array:
    """Split text into lists. Quotes are removed only inside brackets, as in `['a', 'b']`."""
    bracketed = pc.match_substring_regex(text, BRACKETED)
    if bracketed.true_count < pc.not_equal(text, "").true_count / 2:
        bracketed = pc.and_(bracketed, False)
    inner = pc.replace_substring_regex(pc.utf8_slice_codeunits(text, 1, -1), _NUMPY_SCALAR, r"\1")
    text = pc.if_else(bracketed, inner, text)
    if pc.any(pc.and_(bracketed, pc.match_substring_regex(text, "^ *['\"]"))).as_py():
        token = re.compile(rf"{QUOTED}|[^\s{re.escape(mark)}]+")
        lists = [[*map(_unquoted, token.findall(cell))] for cell in text.to_pylist()]
        return pa.array(lists, pa.list_(pa.string()))
    return pc.ascii_split_whitespace(text) if mark == " " else pc.split_pattern(text, mark)


def _unquoted(token: str) -> str:
    if not re.fullmatch(QUOTED, token):
        return token
    if re.search(r"\\[\\'\"u]", token) and not re.search(r"\\[^\\'\"u]", token):
        with suppress(SyntaxError, ValueError):
            return str(ast.literal_eval(token)).encode("utf-16", "surrogatepass").decode("utf-16")
    return token[1:-1]


def items_in(cells: Sequence[str], mark: str) -> list[list[str]]:
    lists = _split(pa.array(cells, pa.string()), mark).to_pylist()
    return [[item.strip() for item in items if item.strip()] for items in lists]


def find_item_separator(
    cells: Sequence[str],
    share_known: Callable[[Sequence[str]], float],
    length: int | None,
    *,
    expected: bool,
) -> str:
    """What separates the items in these cells, or "" if each cell is one item.

    The best separator gives lists of `length`, or known items. One that is not in MARKS must do
    both. With no such evidence, lists must be `expected`, or look like lists of ids.
    """
    if not cells or share_known(cells) == 1:
        return ""
    marks = [mark for mark in MARKS if any(mark in cell for cell in cells)]
    if all(re.match(BRACKETED, cell) for cell in cells) and (marks or cells[0][0] == "["):
        return "," if "," in marks else next(iter(marks), " ")
    others = re.findall(r"[\W_]+", cells[0])
    if not marks and others and others == others[:1] * ((length or 0) - 1):
        return others[0] if share_known(cells[0].split(others[0])) > share_known(cells) else ""
    lists = {mark: items_in(cells, mark) for mark in marks}

    def fit(mark: str) -> tuple[bool, float, float]:
        has_length = np.mean([len(items) == length for items in lists[mark]]) > 0.5
        is_used = np.mean([mark in cell for cell in cells]).round(1)
        return bool(has_length), share_known([*chain(*lists[mark])]), float(is_used)

    if not marks or (length == 1 and not expected):
        return ""
    mark = max(marks, key=fit)
    has_length, known, is_used = fit(mark)
    if known != share_known(cells) and not (has_length and expected):
        return mark if known > share_known(cells) else ""
    return mark if expected or (is_used >= 0.3 and _are_lists_of_ids(lists[mark], cells)) else ""


def _are_lists_of_ids(lists: list[list[str]], cells: Sequence[str]) -> bool:
    """Whether the parts look like ids. Those of `Toy Story 2`, `1 045` and `40.7,-73.9` do not."""
    lengths = set(map(len, lists))
    if not all(re.search(r"\d", item) for item in chain(*lists)):
        return False
    if max(lengths) < 3 and all(re.match(GROUPED_INTEGER, c) or c.isdigit() for c in cells):
        return False
    return len(lengths) > 1 or max(lengths) > 2
