"""Submissions in the sample's layout: where the predictions go, and a number for each test row."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from svdstack.arrays import Floats
from svdstack.data.interactions import Spellings
from svdstack.data.stored import stored
from svdstack.errors import InputError
from svdstack.io.cells import Cells, Positions
from svdstack.io.formats import Text, TextInMemory
from svdstack.io.formats.typed import open_json
from svdstack.io.names import count_meanings
from svdstack.io.rows import ParsedRows
from svdstack.io.schema.roles import Schema
from svdstack.io.table import RawTable, table_of
from svdstack.io.writing import (
    ColumnTypes,
    Template,
    id_text,
    joined,
    number_text,
    type_of_ids,
    unpacked,
)
from svdstack.metrics.metric import Submits

_OWN_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_JSON_TOKEN = re.compile(r'"((?:[^"\\]|\\.)*)"(\s*:)?|([-+.\w]+)|\[\s*\]')
_FENCE = re.compile(r"(?m)^(\ufeff?)```.*(\r\n|\r|\n|\Z)")

_GapSpan = tuple[int, int, int, str]
"""Offsets of a gap's row, of its start and of its end, and any separator to add before it."""


def template_of(
    schema: Schema, gaps: Mapping[int, str], *, to_end: bool = False
) -> tuple[Template, Positions, list[str]]:
    """The table's text, with gaps in the columns of `gaps`, which maps them to their Arrow types.

    Also returns each gap's index when they are counted row by row, and some of the texts that the
    gaps replace. With `to_end`, the last gap takes the rest of its line.
    """
    table, stream = schema.table, schema.table.stream
    columns, places = _columns(table, gaps), sorted(gaps)
    if table.width == 1 and count_meanings(re.split("[,;\t]", schema.name_of(0))) > 1:
        raise InputError(f"{table.name} has each whole line in quotes. Use the original file.")
    if stream.file is None:
        cells = [None if at in gaps else c.text(" ") for at, c in enumerate(table.columns)]
        cells += [None] * (len(columns) - len(cells))
        template = Template.of_columns(cells, len(table), columns, header=bool(table.header))
        template = replace(template, suffix=".parquet" if stream.syntax == "parquet" else ".csv")
        return template, np.arange(len(template)), []
    text = stream.file.whole(verbatim=True)
    if stream.syntax == "json":
        found = _json_gaps(text, table, places)
    else:
        found = list(_delimited_gaps(text, table, places, to_end))
    order = np.argsort([gap[1] for gap in found], kind="stable")
    found = [found[at] for at in order]
    ends = [0, *(end for _, _, end, _ in found)]
    starts = [*(max(row, end) for (row, *_), end in zip(found, ends, strict=False)), len(text)]
    before = [
        text[at:start] + added for at, (_, start, _, added) in zip(starts, found, strict=False)
    ]
    after = [text[end:at] for at, (_, _, end, _) in zip(starts[1:], found, strict=True)]
    head, after[-1] = _FENCE.sub(r"\1", text[: starts[0]]), _FENCE.sub("", after[-1])
    if places[-1] >= table.width and table.header:
        head = re.sub(r"(?=[\r\n]+\Z)", lambda _: stream.sep + columns[-1][0], head, count=1)
    is_table = stream.syntax == "delimited" and not to_end
    template = Template(
        head,
        pa.array(before, pa.string()),
        pa.array(after, pa.string()),
        "json" if stream.syntax == "json" else "delimited" if is_table else "lines",
        stream.sep,
        _suffix_of(table),
        schema.options.encoding or "utf-8",
        columns,
    )
    return template, order, [text[start:end] for _, start, end, _ in found[:100]]


def _columns(table: RawTable, gaps: Mapping[int, str]) -> ColumnTypes:
    names = [*(table.header or map(str, range(table.width))), "rating"]
    kinds = {at: type_of(cells) for at, cells in enumerate(table.columns)} | dict(gaps)
    return tuple((names[at], kinds[at]) for at in range(len(kinds)))


def type_of(cells: Cells) -> str:
    """A column's type as `ColumnTypes` writes it."""
    kind = "int64" if pa.types.is_integer(cells.values.type) else "string"
    if cells.declared is not None and not cells.is_category:
        kind = str(cells.declared)
    return " " * cells.is_list + kind


def _suffix_of(table: RawTable) -> str:
    suffix = unpacked(Path(table.name)).suffix.lower()
    if table.stream.syntax == "json":
        return ".jsonl" if suffix == ".jsonl" else ".json"
    is_csv = table.stream.sep in ",;" and table.stream.syntax == "delimited"
    return suffix if suffix in _OWN_SUFFIXES else ".csv" if is_csv else ".txt"


def _delimited_gaps(
    text: str, table: RawTable, places: Sequence[int], to_end: bool
) -> Iterator[_GapSpan]:
    sep = table.stream.sep
    pad = {" ": "", "\t": " *"}.get(sep, "[ \t]*")
    between = "[ \t]+" if sep == " " else re.escape(sep)
    ends = rf"(?={between}|[\r\n]|\Z)"

    def field(at: int) -> str:
        if to_end and at == places[-1]:
            return rf"{pad}(?P<g{at}>[^\r\n]*?)(?={pad}(?:{between})*(?:[\r\n]|\Z))"
        value = rf'(?(q{at})(?:[^"]|"")*|[^\r\n]*?)'
        return rf'(?>{pad}(?P<q{at}>")?(?P<g{at}>{value})(?(q{at})"){pad}{ends})'

    # A sample's rows may stop where the prediction is to go.
    pattern = "\ufeff?" + "[ \t]*" * (sep == " ") + field(0)
    pattern += "".join(f"(?:{between}{field(at)})?" for at in range(1, places[-1] + 1))
    match, groups = re.compile(pattern).match, [f"g{at}" for at in places]
    line_starts = [0, 0, *(found.end() for found in re.finditer(r"\r\n|\r|\n", text))]
    lines = np.concatenate([batch.lines() for batch in table.stream.batches() if batch.lines])
    for line in lines.tolist():
        row = line_starts[line]
        if len(lines) != len(table) or not (found := match(text, row)):
            raise InputError(f"{table.name}, line {line}: the sample's layout cannot be followed.")
        for group in groups:
            start, end = found.span(group)
            yield (row, start, end, "") if start >= 0 else (row, found.end(), found.end(), sep)


def _json_gaps(text: str, table: RawTable, places: Sequence[int]) -> list[_GapSpan]:
    """Find the gaps by parsing a copy in which every value is replaced by its token's number."""
    spans: list[tuple[int, int]] = []

    def numbered(token: re.Match[str]) -> str:
        if token[2]:
            return token[0]
        is_empty_list = token.lastindex is None
        inside = token.start() + 1
        spans.append((inside, inside) if is_empty_list else token.span(token.lastindex or 0))
        return f"[{len(spans) - 1}]" if is_empty_list else str(len(spans) - 1)

    copy = TextInMemory(Path(table.name), text=_JSON_TOKEN.sub(numbered, text))
    columns = table_of(open_json(copy)).columns
    by_place = []
    for at in places:
        cells = columns[at] if at < len(columns) and columns[at].members.holds_numbers else None
        if cells is None or len(table) not in (len(cells), len(cells.members)):
            problem = "give each of its rows a value where the prediction goes."
            raise InputError(f"{table.name}: {problem}")
        found = [spans[number] for number in cells.values.to_pylist()]
        if cells.lengths is not None and table.columns[at].is_list:
            lasts = cells.lengths.cumsum() - 1
            found = [
                (text.rindex("[", 0, found[first][0]), text.index("]", found[last][1]) + 1)
                for first, last in zip(lasts - cells.lengths + 1, lasts, strict=True)
            ]
        by_place.append([(start - 1, start, end, "") for start, end in found])
    return [gap for row in zip(*by_place, strict=True) for gap in row]


MAX_STEPS = 1_001
_BOOLEAN_WORDS = [
    (case(no), case(yes))
    for no, yes in (("false", "true"), ("no", "yes"))
    for case in (str.lower, str.title, str.upper)
]


@stored("Scale")
@dataclass(frozen=True)
class RatingScale:
    """The range of the training ratings, and the values to round to if that was asked for."""

    low: float
    high: float
    steps: Sequence[float] = ()
    spellings: Spellings = ()
    """How the training file writes each level. Empty if there are too many levels."""

    @staticmethod
    def of(ratings: Floats, *, rounded: bool, spellings: Spellings = ()) -> RatingScale:
        low, high = float(ratings.min()), float(ratings.max())
        if not rounded:
            return RatingScale(low, high, (), spellings)
        # Through text, since the steps of a scale are short decimals and float32 has none.
        seen = np.unique(ratings)[: MAX_STEPS + 1].astype(str).astype(float)
        step = np.diff(seen).min().round(6)
        places = (seen - seen[0]) / max(step, 1e-6)
        if np.allclose(places, places.round(), atol=1e-3) and high - low < 1e5 * step:
            seen = (seen[0] + step * np.arange(round((high - low) / step) + 1)).round(6)
        elif len(seen) > MAX_STEPS // 10:
            raise InputError("The ratings are not on a scale with steps: drop --round-to-scale.")
        return RatingScale(low, high, seen.clip(low, high).tolist(), spellings)

    @property
    def levels(self) -> Floats:
        return np.array([level for level, _ in self.spellings], np.float32)

    def spell(self, values: Floats) -> Text:
        """Levels as the training file writes them, and any other value as a plain number."""
        spelt = pa.array([text for _, text in self.spellings], pa.string())
        found = pc.index_in(pa.array(values), pa.array(self.levels))
        return pc.coalesce(spelt.take(found), number_text(values))

    def snap(self, values: Floats) -> Floats:
        """Round to the nearest step, if there are steps."""
        if not self.steps:
            return values
        steps = np.array(self.steps, np.float32)
        return steps[np.searchsorted((steps[1:] + steps[:-1]) / 2, values, side="right")]


YES_OR_NO = RatingScale(0, 1, (), ((0.0, "0"), (1.0, "1")))
"""The scale of interactions, whose pairs are true or false."""


@stored("RatingTemplate")
@dataclass(frozen=True, eq=False)
class RatingTemplate:
    """Writes one prediction for each test row into a sample's layout."""

    text: Template
    scale: RatingScale
    decimal: str = "."
    as_levels: bool = False
    """Write the training file's levels as that file does: `1.0`, `05` or `yes`."""
    truths: Sequence[str] = ()
    """The sample's words for the levels 0 and 1, such as `False` and `True`, if it has words."""

    def __len__(self) -> int:
        return len(self.text)

    def holding(self, submits: Submits, scale: RatingScale) -> RatingTemplate:
        """A copy that writes what a metric scores: numbers on `scale`, levels or probabilities."""
        scale = RatingScale(0, 1) if submits == "probability" else scale
        if self.truths and scale.levels.tolist() == [0, 1]:
            scale = replace(scale, spellings=tuple(zip((0.0, 1.0), self.truths, strict=True)))
        return replace(self, scale=scale, as_levels=submits == "level")

    def write(self, predictions: ArrayLike, path: Path) -> Path:
        """Write one prediction for each test row. On any error, `path` is left as it was."""
        return self.text.write(self.texts(predictions), path)

    def texts(self, predictions: ArrayLike) -> Text:
        """The predictions as the text that fills the gaps."""
        values = np.asarray(predictions, np.float32)
        self._check_values(values)
        written = self.scale.spell if self.as_levels else number_text
        numbers = pc.replace_substring(written(self.scale.snap(values)), ".", self.decimal)
        return self.text.escaped(numbers)

    def _check_values(self, values: Floats) -> None:
        if values.shape != (len(self),):
            raise InputError(f"There are {values.size:,} predictions for {len(self):,} test rows.")
        low, high = np.float32(self.scale.low), np.float32(self.scale.high)
        if not (valid := (values >= low) & (values <= high)).all():
            row = int(valid.argmin())
            raise InputError(
                f"The prediction for test row {row + 1:,} is {values[row]:g}, which is not on "
                f"the rating scale, {low:g} to {high:g}."
            )


def plain_template(
    users: pd.Categorical, items: pd.Categorical, scale: RatingScale
) -> RatingTemplate:
    """The layout `user,item,rating`."""
    columns = ("user", type_of_ids(users)), ("item", type_of_ids(items)), ("rating", "int64/double")
    text = Template.of_columns([id_text(users), id_text(items), None], len(users), columns)
    return RatingTemplate(text, scale)


def template_like(rows: ParsedRows, scale: RatingScale) -> RatingTemplate:
    """The table's own layout, with predictions in its rating column or else after the last."""
    schema, table = rows.schema, rows.schema.table
    if table.stream.syntax == "blocks":
        has_returns = table.stream.file and "\r\n" in table.stream.file.whole(verbatim=True)
        line_end = "\r\n" if has_returns else "\n"
        return RatingTemplate(_in_blocks(id_text(rows.items), line_end), scale)
    if table.stream.syntax == "matrix" and schema.purpose == "sample":
        raise InputError(
            f"{table.name} is a sparse matrix, and none is written. Give it as --test."
        )
    if table.source_rows is not None and table.stream.file and table.stream.syntax != "json":
        raise InputError(f"{table.name} has lists of items, and so no place for each prediction.")
    gap = next(iter(schema.all_of("rating")), table.width)
    cells = schema.cells("rating")
    filler, declared = (cells.examples, cells.declared) if cells else ([], None)
    text = template_of(schema, {gap: f"{declared or 'int64'}/double/bool"})[0]
    has_commas = any(re.fullmatch(r"-?\d+,\d+", value) for value in filler)
    is_told = schema.options.decimal == "," and text.sep != ","
    truths = next((words for words in _BOOLEAN_WORDS if filler and {*filler} <= {*words}), ())
    return RatingTemplate(text, scale, "," if has_commas or is_told else ".", truths=truths)


def _in_blocks(items: Text, line_end: str) -> Template:
    """The Netflix Prize's layout: a heading for each run of an item, and then bare predictions."""
    starts = np.append(True, np.asarray(pc.not_equal(items[1:], items[:-1])))
    before = pc.if_else(pa.array(starts), joined([items, f":{line_end}"]), "")
    return Template("", before, pa.repeat(line_end, len(items)), "lines", suffix=".txt")
