"""Cells of text that hold lists of items, such as `31 52 9` or `['a', 'b']`."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.io.cells import Cells
from svdstack.io.formats.stream import Text
from svdstack.io.ids import GROUPED_INTEGER

MARKS = ("|", "\t", ",", ";", " ")
BRACKETED = r"(?s)^[\[({](.*)[\])}]$"
QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_NUMPY_SCALAR = r"np\.\w+\(([^()]*)\)"


def split_cells(cells: Cells, mark: str) -> Cells:
    """The same column, as lists."""
    labels, codes = cells.encoded()
    lists = _split(labels, mark)
    members = pc.utf8_trim_whitespace(lists.flatten())
    filled = pc.not_equal(members, "")
    rows = np.asarray(pc.list_parent_indices(lists).filter(filled))
    lengths = np.bincount(rows, minlength=len(labels))
    return replace(Cells.of(members.filter(filled)), lengths=lengths).take(codes)


def _split(text: Text, mark: str) -> pa.Array:
    """Quotes are part of an id, unless the list has brackets."""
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


def find_mark(
    cells: Sequence[str],
    share_known: Callable[[Sequence[str]], float],
    length: int | None,
    *,
    expected: bool,
) -> str:
    """What separates the items in these cells, or nothing if each cell is one item.

    It is the mark that gives lists of `length`, or known items. One that is not among MARKS must
    do both. Failing that, lists must be `expected`, or look like lists of ids.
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
    """`Toy Story 2` is none, nor are `1 045` and `40.7,-73.9`, whose parts keep their places."""
    lengths = set(map(len, lists))
    if not all(re.search(r"\d", item) for item in chain(*lists)):
        return False
    if max(lengths) < 3 and all(re.match(GROUPED_INTEGER, c) or c.isdigit() for c in cells):
        return False
    return len(lengths) > 1 or max(lengths) > 2
