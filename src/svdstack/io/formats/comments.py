"""Comment lines in a text file, told apart from rows whose first id starts with `#`."""

import re
from dataclasses import dataclass, replace
from itertools import islice

from svdstack.io.formats.delimited import Row, commonest, read_rows
from svdstack.io.formats.stream import SAMPLE_ROWS
from svdstack.io.formats.text import Block
from svdstack.io.names import count_meanings, is_number

_MARKS = ("#", "%", "//", "```")
# A quoted field is matched too, so that its lines are passed over.
_MARKED_LINE = re.compile(r'^(?:[#%]|//|```).*|(?:^|(?<=[,;\t|: ]))"(?:[^"]++|"")*+"', re.MULTILINE)
_PROSE = re.compile(r"([#%]+|//)( |$)")


def has_marks(text: str) -> bool:
    return text.startswith(_MARKS) or any(m[0] in text and f"\n{m}" in text for m in _MARKS)


def without_marked_lines(block: Block) -> Block:
    """What to judge the separator and the width by. If ids start so, that is all of it."""
    if not has_marks(block.text):
        return block
    lines = block.text.split("\n", 4 * SAMPLE_ROWS)[:-1]
    plain = [line for line in lines if not line.startswith(_MARKS)]
    return replace(block, text="\n".join(plain) + "\n") if any(plain[1:]) else block


@dataclass(frozen=True)
class Comments:
    sep: str
    width: int
    ids_are_digits: bool
    ids_are_marked: bool
    has_header: bool

    @staticmethod
    def of(first: Block, sep: str) -> "Comments":
        rows = list(islice(read_rows(without_marked_lines(first), sep), SAMPLE_ROWS))
        firsts = [row.fields[0] for row in rows[-20:] if count_meanings(row.fields) < 2]
        return Comments(
            sep,
            width=commonest(len(row.fields) for row in rows) if rows else 1,
            ids_are_digits=bool(firsts) and all(map(str.isdigit, firsts)),
            ids_are_marked=bool(firsts) and all(first.startswith(_MARKS) for first in firsts),
            has_header=bool(
                rows and count_meanings(rows[0].fields) and rows[0].fields[0][:1] != "#"
            )
            or any(
                count_meanings(row.fields) > 1 and not row.fields[0].startswith(_MARKS)
                for row in rows[:30]
            ),
        )

    def blanked(self, block: Block) -> Block:
        """The block with its comments made blank, so that the lines keep their numbers."""
        if self.ids_are_marked or not has_marks(block.text):
            return block
        return replace(block, text=_MARKED_LINE.sub(lambda m: self._kept(block, m), block.text))

    def _kept(self, block: Block, match: re.Match[str]) -> str:
        line = match[0]
        if line.startswith('"'):
            return line
        bare = line.lstrip("#%/ ") if _PROSE.match(line) else line
        fields = next(read_rows(replace(block, text=bare), self.sep), Row(0, [])).fields
        names = re.split(r"[\s,;]+", line.lstrip("#%/ ").rpartition(": ")[2].strip())
        if len(names) == self.width and count_meanings(names) > 1 and not self.has_header:
            return self.sep.join(names)  # NumPy writes a header as given, whatever the separator.
        if len(fields) != self.width or line.startswith("```"):
            return ""
        is_first = block.first_line == 1 and not match.start() and not any(map(is_number, fields))
        if count_meanings(fields) > (not is_first) and not self.has_header:
            return bare  # The header, as NumPy writes it.
        is_row_put_aside = self.ids_are_digits and fields[0].lstrip("#%/").isdigit()
        return "" if _PROSE.match(line) or is_row_put_aside else line
