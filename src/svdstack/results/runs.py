"""Finished runs as users see them: each run's table of members, and the leaderboard."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from svdstack.errors import InputError
from svdstack.jobs.progress import Progress
from svdstack.services.environment import go_offline, users_mlflow
from svdstack.storage.paths import added_umask, shortest
from svdstack.storage.records import Run, Scored, all_runs, find_run
from svdstack.storage.workspace import Workspace

if TYPE_CHECKING:  # These are slow to import, and a run starts its server first.
    import optuna
    import pandas as pd


class FinishedRun(Run):
    """What `run`, `tune` and `blend` return. A notebook displays it as its table."""

    @staticmethod
    def of(run: Run) -> FinishedRun:
        return FinishedRun(run.workspace, run.record, run.own_metric)

    def table(self) -> pd.DataFrame:
        """The members, best first, and the blend, as the terminal shows them."""
        import pandas as pd

        return pd.DataFrame(member_rows(self))

    def stages(self) -> pd.DataFrame:
        """The score after each stage, from the baseline on, and what it adds to the one before."""
        import pandas as pd

        return pd.DataFrame(stage_rows(self))

    def contributions(self, features: Sequence[Callable[..., Any]] = ()) -> pd.DataFrame:
        """Each member's seconds, and the score that is lost without it, with its noise.

        The first call refits the trees and the ridge once for each member, from the stored
        predictions. It saves the result with the run, and adds it to the report. If the run had
        `features`, give them again, since it does not store those functions.
        """
        import pandas as pd

        frame = pd.DataFrame(contribution_rows(self, Progress(), features))
        return frame.astype({"lost_without": float, "noise": float})

    def out_of_fold(self) -> pd.DataFrame:
        """user, item, fold, rating, a column for each member, and blend. Ids are text.

        Members give expected ratings, and `blend` is what would be submitted. For lists a row is
        a candidate, `rating` says whether it is a positive, and `blend` is its place in the list.
        """
        from svdstack.results.frames import out_of_fold_frame

        return out_of_fold_frame(self)

    def test_predictions(self) -> pd.DataFrame:
        """user, item, a column for each member, and blend, in the submission's order."""
        from svdstack.results.frames import test_frame

        return test_frame(self)

    def candidates(
        self, features: Sequence[Callable[..., Any]] = ()
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The held-out and the test's candidates with their features, for a ranker of your own.

        The first has user, item, group, fold and label before the features, and the second user,
        item and group. `features` adds columns as in `run`, which does not store those functions.
        Add a column `score` to each, out of fold by `fold`, and `blend` takes them as a member.
        """
        from svdstack.results.frames import candidate_frames

        return candidate_frames(self, features)

    def studies(self) -> dict[str, optuna.Study]:
        """For each tuned member, a copy of its Optuna study with the trials that this run used."""
        from svdstack.tuning.studies import copies

        return copies(self.workspace, [member for member in self.models if member.study])

    def show_report(self, height: int = 700) -> InlinePage:
        """The report, for a notebook to display."""
        if not (self.report and self.report.is_file()):
            raise InputError(f"The report of run {self.name} is gone. Run it again.")
        return InlinePage(self.report.read_text("utf-8"), height)

    def _repr_html_(self) -> str:
        import pandas as pd

        path = self.submission
        where = f": <code>{escape(str(shortest(path)))}</code>" if path else ""
        tables = "".join(
            pd.DataFrame(as_text(rows)).to_html(index=False, border=0)
            for rows in (member_rows(self), stage_rows(self))
            if rows
        )
        steps = "".join(
            f"<p>{escape(one.reason)}<br><code>{escape(self.command(one))}</code></p>"
            for one in self.record.suggestions
        )
        return f"{tables}<p>Run <b>{escape(self.name)}</b>{where}</p>{steps}"


@dataclass(frozen=True, repr=False)
class InlinePage:
    """A whole page, in a frame that keeps its styles apart from the notebook's."""

    page: str
    height: int

    def _repr_html_(self) -> str:
        style = f"width:100%; height:{self.height:d}px; border:0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.page)}"></iframe>'


_STYLES = {"candidates' recall": ".3f", "trials": "d", "seconds": ".1f"}
_STYLES |= dict.fromkeys(("weight", "weight before trees"), ".2f")


def member_rows(run: Run) -> list[dict[str, Any]]:
    """A row for each member, best first, and one for the blend. Empty columns are left out."""
    record, title = run.record, run.record.metric.title
    weight, weights = record.weights

    def scores(name: str, scored: Scored) -> dict[str, Any]:
        return {
            "model": name,
            f"{'best' if record.kind == 'tune' else 'CV'} {title}": scored.cv_score,
            f"test {title}": scored.test_score,
            "candidates' recall": scored.candidate_recall,
        }

    rows = [
        scores(member.name, member)
        | {
            weight.replace("_", " "): weights[member.name],
            "dual adds": member.dual_gain,
            "trials": member.trials or None,
            "tuning adds": member.tuning_gain,
            "seconds": member.total_seconds or None,
            "size": member.nbytes or None,
        }
        for member in run.best_first
    ]
    if has_blend(run):
        size = path.stat().st_size if (path := run.model_file) and path.exists() else None
        rows.append(scores("blend", record) | {"seconds": record.timings.finishing, "size": size})
    names = [name for name in rows[0] if any(row.get(name) is not None for row in rows)]
    return [{name: row.get(name) for name in names} for row in rows]


def has_blend(run: Run) -> bool:
    return run.record.kind in ("run", "blend")


def stage_rows(run: Run) -> list[dict[str, Any]]:
    score = f"CV {run.record.metric.title}"
    return [{"stage": s.label, score: s.cv_score, "adds": s.gain} for s in run.record.stages]


def contribution_rows(
    run: Run, progress: Progress, features: Sequence[Callable[..., Any]] = ()
) -> list[dict[str, Any]]:
    """A row for each member, the most missed first. They are measured if they have not been."""
    if features or not any(member.contribution for member in run.models):
        _add_contributions(run, progress, features)
    rows: list[dict[str, Any]] = [
        {
            "model": member.name,
            "seconds": member.total_seconds,
            "lost_without": (found := member.contribution) and found.loss,
            "noise": found and found.noise,
            "verdict": found.verdict if found else "needed",
        }
        for member in run.models
    ]
    return sorted(rows, key=lambda row: -math.inf if (x := row["lost_without"]) is None else -x)


def _add_contributions(
    run: Run, progress: Progress, features: Sequence[Callable[..., Any]]
) -> None:
    from svdstack.results.contributions import measure
    from svdstack.results.report.page import write_report
    from svdstack.results.stored_runs import stored_holdout

    if run.record.settings.get("features") and not features:
        raise InputError(
            f"The trees of run {run.name} read features that only your code knows. In Python, give "
            "them again: run.contributions(features=[...])."
        )
    if not run.known_metric():
        raise InputError(
            f"Run {run.name} was scored by {run.metric}, which only your code knows. Call "
            "contributions() on the run that svdstack.run or svdstack.blend returns."
        )
    holdout, members = stored_holdout(run, features)
    if not (found := measure(run, holdout, members, progress)):
        return
    for member in run.models:
        member.contribution = found.get(member.name)
    # Another command may have attached one since this run was read.
    run.record.public_score = find_run(run.workspace, run.name).record.public_score
    with added_umask(run.workspace.umask()):
        run.save()
        page = write_report(run, holdout, [*members.values()], run.predictions().out_of_fold)
    losses = {f"lost_without.{name}": one.loss for name, one in found.items()}
    if trouble := _log_later(run, losses, page):
        progress.warn(f"The contributions are saved with the run, but not in MLflow: {trouble}")


def as_text(rows: list[dict[str, Any]]) -> list[dict[str, str]]:
    """The rows of a table, with each cell formatted for display."""

    def cell(name: str, value: float | str | None) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return decimal(int(value)) if name == "size" else format(value, _STYLES.get(name, ".4f"))

    return [{name: cell(name, value) for name, value in row.items()} for row in rows]


def standings(workspace: Workspace) -> list[dict[str, Any]]:
    """The leaderboard: runs grouped by folds and metric, latest group first, then best first."""
    runs = all_runs(workspace)
    groups = list(dict.fromkeys(run.record.validation for run in reversed(runs)))

    def standing(run: Run) -> tuple[bool, int, float]:
        group = groups.index(run.record.validation)
        return run.cv_score is None, group, run.record.metric.loss(run.cv_score)

    runs.sort(key=standing)
    return [
        leaderboard_entry(run) | {"folds": groups.index(run.record.validation) + 1} for run in runs
    ]


def leaderboard_entry(run: Run) -> dict[str, Any]:
    """A run's summary, with its cost. `fit_seconds` counts reused fits too."""
    record = run.record
    return run.summary() | {
        **record.model_dump(mode="json", include={"kind", "started", "public_score"}),
        "metric_label": record.metric.title,
        "seconds": record.timings.total,
        "fit_seconds": sum(member.total_seconds for member in run.models),
        "models": [
            member.model_dump(mode="json", exclude={"predictions", "curve", "importances"})
            for member in run.models
        ],
    }


def attach_public_score(run: Run, score: float, warn: Callable[[str], None]) -> None:
    """Save the score with the run. It takes no lock, so another run may train meanwhile."""
    if not math.isfinite(score):
        raise InputError(f"--public-score must be a finite number, not {score}.")
    if run.submission is None:
        raise InputError(f"Run {run.name} wrote no submission, so it cannot have a public score.")
    run.record.public_score = score
    run.save()
    if trouble := _log_later(run, {"public_score": score}):
        warn(f"The score is saved with the run, but not in MLflow: {trouble}")


def _log_later(run: Run, metrics: dict[str, float], report: str | None = None) -> str | None:
    """Add to a finished run in MLflow. Return the reason if that fails."""
    database = run.workspace.mlflow_database
    if not (database.exists() or users_mlflow()):
        return f"there is no {database}, and MLFLOW_TRACKING_URI is not set."
    go_offline()
    from mlflow import MlflowClient

    from svdstack.services.mlflow_store import log_record_file, tracking_uri

    try:
        client = MlflowClient(tracking_uri(run.workspace))
        for name, value in metrics.items():
            client.log_metric(run.run_id, name, value)
        if report:
            with added_umask(run.workspace.umask()):
                client.log_text(run.run_id, report, "report.html")
        log_record_file(client, run.workspace, run.record)
    except Exception as error:  # Each kind of store has errors of its own.
        return str(error)
    return None
