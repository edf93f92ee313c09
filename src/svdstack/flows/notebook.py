"""Progress in a notebook: one output that is redrawn, and needs no widgets."""

import sys
import time
from html import escape
from typing import Any

from svdstack.jobs.progress import Pace, Progress

_SECONDS_BETWEEN_DRAWS = 0.5


def in_a_notebook() -> bool:
    """In any Jupyter kernel, Colab's and Kaggle's too, but not in IPython's terminal."""
    ipython = sys.modules.get("IPython")
    return bool(ipython and getattr(ipython.get_ipython(), "kernel", None))


class NotebookProgress(Progress):
    """The notes so far, and a bar for the present stage. Only the notes stay."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._title, self._pace, self._drawn = "", Pace(None), 0.0
        display: Any = sys.modules["IPython.display"]
        self._output = display.display(self._content(), raw=True, display_id=True)

    def note(self, text: str) -> None:
        self._lines.append(text)
        self._draw()

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}")

    def stage(self, title: str, total: float | None = None) -> None:
        self._title, self._pace = title, Pace(total)
        self._draw()

    def advance(self, amount: float) -> None:
        self._pace.advance(amount)
        if time.monotonic() > self._drawn + _SECONDS_BETWEEN_DRAWS:
            self._draw()

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        self._output.update(self._content(), raw=True)

    def _content(self) -> dict[str, str]:
        html = "".join(f"<div>{escape(line)}</div>" for line in self._lines)
        if self._title:
            value = f' value="{self._pace.share:.3f}"' if self._pace.total else ""
            html += f"<b>{self._title}</b> <progress{value}></progress> {self._pace.time_left()}"
        # MathJax would take two dollar signs in a file's name for a formula.
        html = f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
        return {"text/html": html, "text/plain": "\n".join([*self._lines, self._title])}
