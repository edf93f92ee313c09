"""How flows say what they are doing."""

import logging

_log = logging.getLogger("svdstack")


class Progress:
    """Reports to the `svdstack` logger. The command line overrides it with progress bars."""

    def note(self, text: str) -> None:
        """One line on what was found or decided."""
        _log.info(text)

    def warn(self, text: str) -> None:
        """One line on something that was asked for and will not happen."""
        _log.warning(text)

    def stage(self, title: str, total: float | None = None) -> None:
        """A stage begins, of `total` units of work if that is known. It ends the one before."""
        _log.info(title)

    def advance(self, amount: float) -> None:
        """So many more units of the present stage are done."""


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

    def stage(self, title: str, total: float | None = None) -> None:
        self._shown.stage(title, total)

    def advance(self, amount: float) -> None:
        self._shown.advance(amount)
