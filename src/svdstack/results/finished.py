"""What `run`, `tune` and `blend` return: a run, with its results as DataFrames and displays."""

from __future__ import annotations

from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

from svdstack.errors import InputError
from svdstack.results.table import rows_of, written
from svdstack.storage.paths import shortest
from svdstack.storage.records import Run

if TYPE_CHECKING:  # A run starts its server before it imports these.
    import optuna
    import pandas as pd


class FinishedRun(Run):
    """In a notebook it displays as its table."""

    @staticmethod
    def of(run: Run) -> FinishedRun:
        return FinishedRun(run.workspace, run.record, run.own_metric)

    def table(self) -> pd.DataFrame:
        """The members, best first, and the blend, as the terminal shows them."""
        import pandas as pd

        return pd.DataFrame(rows_of(self))

    def out_of_fold(self) -> pd.DataFrame:
        """user, item, fold, rating, a column for each member, and blend. Ids are text.

        Members give expected ratings, and `blend` is what would be submitted. For lists a row is
        a candidate, `rating` says whether it came true, and `blend` is its place in the list.
        """
        from svdstack.results.frames import predictions_of

        return predictions_of(self, 0)

    def test_predictions(self) -> pd.DataFrame:
        """user, item, a column for each member, and blend, in the submission's order."""
        from svdstack.results.frames import predictions_of

        return predictions_of(self, 1)

    def studies(self) -> dict[str, optuna.Study]:
        """For each tuned member, a copy of its Optuna study with the trials that this run used."""
        from svdstack.tuning.studies import copies

        return copies(self.workspace, [member for member in self.models if member.study])

    def show_report(self, height: int = 700) -> Inline:
        """The report, for a notebook to display."""
        if not (self.report and self.report.is_file()):
            raise InputError(f"The report of run {self.name} is gone. Run it again.")
        return Inline(self.report.read_text("utf-8"), height)

    def _repr_html_(self) -> str:
        import pandas as pd

        path = self.submission
        where = f": <code>{escape(str(shortest(path)))}</code>" if path else ""
        table = pd.DataFrame(written(self)).to_html(index=False, border=0)
        return f"{table}<p>Run <b>{escape(self.name)}</b>{where}</p>"


@dataclass(frozen=True, repr=False)
class Inline:
    """A whole page, in a frame that keeps its styles from the notebook's."""

    page: str
    height: int

    def _repr_html_(self) -> str:
        style = f"width:100%; height:{self.height:d}px; border:0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.page)}"></iframe>'
