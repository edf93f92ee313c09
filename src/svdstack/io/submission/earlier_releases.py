"""Converting the templates that earlier releases stored, so that `blend` can submit their runs."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.arrays import Codes
from svdstack.data.stored import stored
from svdstack.io.formats import Text
from svdstack.io.submission import RatingScale, RatingTemplate
from svdstack.io.submission.lists import ListStyle, ListTemplate
from svdstack.io.writing import Template, joined


@stored("Template")
@dataclass(frozen=True, eq=False)
class OldTemplate:
    before: Text
    after: Text
    """Null on a line that has no prediction, which is never the last."""
    scale: RatingScale
    suffix: str = ".csv"
    decimal: str = "."
    encoding: str = "utf-8"
    as_levels: bool = False

    def upgraded(self) -> RatingTemplate:
        has_gap = self.after.is_valid()
        above = pc.if_else(has_gap, "", joined([self.before, "\n"]))
        before = joined([pa.concat_arrays([pa.array([""]), above[:-1]]), self.before])
        texts = before.filter(has_gap), joined([self.after.drop_null(), "\n"])
        text = Template("", *texts, "lines", "\t", self.suffix, self.encoding)
        return RatingTemplate(text, self.scale, self.decimal, self.as_levels)


@stored("ListStyle")
@dataclass(frozen=True)
class OldListStyle:
    header: str | None
    sep: str
    mark: str
    has_fields: bool
    opening: str
    closing: str
    padded: bool
    suffix: str
    encoding: str


@stored("ListTemplate")
@dataclass(frozen=True, eq=False)
class OldListTemplate:
    style: OldListStyle
    before: Text
    after: Text
    items: Text
    length: int
    fewest: Codes
    a_row_each: bool

    def upgraded(self) -> ListTemplate:
        old, gaps = self.style, np.arange(len(self.before), dtype=np.int32)
        head = "" if old.header is None else old.header + "\n"
        in_fields = old.has_fields and not self.a_row_each
        after = joined([self.after, "\n"])
        text = Template(head, self.before, after, "delimited", old.sep, old.suffix, old.encoding)
        text = replace(text, syntax="lines") if in_fields else text
        style = ListStyle(old.mark, old.opening, old.closing)
        style = ListStyle(old.sep, quoting="csv if needed") if in_fields else style
        owners, places = np.divmod(gaps, self.length) if self.a_row_each else (gaps, None)
        return ListTemplate(
            text, self.items, self.length, self.fewest, owners, style, places, self.a_row_each
        )
