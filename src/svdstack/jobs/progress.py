"""How flows say what they are doing."""

import bisect
import logging
import math
import time
from collections.abc import Callable

_KNOWN_FROM = 0.15  # of a stage, before which its pace says little
_log = logging.getLogger("svdstack")


class Progress:
    """Reports to the `svdstack` logger. The command line overrides it with progress bars."""

    def note(self, text: str) -> None:
        """One line on what was found or decided."""
        _log.info(text)

    def warn(self, text: str) -> None:
        """One line on something that was asked for and will not happen."""
        _log.warning(text)

    def stage(self, title: str, total: float | None = None, unit: str = "fit") -> None:
        """A stage begins, of `total` units of work if that is known. It ends the one before."""
        _log.info(title)

    def advance(self, amount: float) -> None:
        """Report that `amount` more units of the present stage are done."""


class Journal(Progress):
    """Passes everything on, and keeps the notes and warnings for the run's record."""

    def __init__(self, shown: Progress) -> None:
        self._shown = shown
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        self.notes.append(text)
        self._shown.note(text)

    def warn(self, text: str) -> None:
        self.notes.append(text)
        self._shown.warn(text)

    def stage(self, title: str, total: float | None = None, unit: str = "fit") -> None:
        self._shown.stage(title, total, unit)

    def advance(self, amount: float) -> None:
        self._shown.advance(amount)


class Pace:
    """How far a stage is, and how long the rest will take."""

    def __init__(self, total: float | None, clock: Callable[[], float] = time.monotonic) -> None:
        self.total, self._clock = total, clock
        self._done, self._times = [0.0], [clock()]

    def advance(self, amount: float) -> None:
        self._done.append(self._done[-1] + amount)
        self._times.append(self._clock())

    @property
    def share(self) -> float:
        return min(1.0, self._done[-1] / self.total) if self.total else 0.0

    def time_left(self) -> str:
        """An estimate from the later half of the work so far: the first fits compile kernels."""
        if not self.total or not _KNOWN_FROM <= self.share < 1:
            return ""
        half = bisect.bisect_left(self._done, self._done[-1] / 2)
        work, spent = self._done[-1] - self._done[half], self._times[-1] - self._times[half]
        if work <= 0 or spent < 1:
            return ""
        seconds = math.ceil((self.total - self._done[-1]) * spent / work)
        return f"about {seconds} s left" if seconds < 120 else f"about {seconds / 60:.0f} min left"
