"""What a finished run leaves behind: `mlruns/runs/<name>/run.json` and the arrays it names."""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

from svdstack.atomic import write_text
from svdstack.errors import InputError, did_you_mean
from svdstack.fingerprints import digest
from svdstack.metrics.metric import RMSE, Metric, MetricInfo
from svdstack.metrics.registry import find_metric
from svdstack.storage.findings import (
    CandidateQuality,
    Contribution,
    StageName,
    StageScore,
    Suggestion,
)
from svdstack.storage.paths import shortest
from svdstack.storage.workspace import Workspace

if TYPE_CHECKING:
    from svdstack.arrays import Submitted
    from svdstack.ensemble.members import Prediction
    from svdstack.io.competition import Competition
    from svdstack.splitting.folds import Folds
    from svdstack.storage.predictions import Predictions

FORMAT = 2
RunKind = Literal["run", "tune", "train", "blend"]
Curve = list[tuple[int, float]]
"""(epoch, score on held-out ratings of the first fold)"""


@dataclass(frozen=True)
class Trial:
    """One set of parameters that the tuner tried, and how it did."""

    number: int
    params: dict[str, Any]
    state: Literal["complete", "pruned", "failed"]
    score: float | None
    curve: Curve
    seconds: float
    cost: float = 0.0
    """The thread-seconds of one fit with these parameters, on all the users."""


def ranked(trials: Iterable[Trial], info: MetricInfo) -> list[Trial]:
    """The complete trials, best first."""
    complete = (trial for trial in trials if trial.state == "complete")
    return sorted(complete, key=lambda trial: info.loss(trial.score))


class Scored(BaseModel):
    """The scores of a member, or of a run's blend."""

    name: str
    cv_score: float | None = None
    """The run's metric over all held-out ratings. After `tune` alone, the best trial's score."""
    test_score: float | None = None
    cv_rmse: float | None = None
    """The RMSE of the expected ratings, whatever the run's metric."""
    test_rmse: float | None = None
    candidate_recall: float | None = None
    """Under a list metric: the share of held-out positives that were among its candidates."""
    predictions: str | None = None


class MemberRecord(Scored):
    weight: float | None = None
    seconds: float = 0.0
    """The time spent training its folds and its refit, in this run or in an earlier one."""
    tuning_seconds: float = 0.0
    nbytes: int | None = None
    params: dict[str, Any] = Field(default_factory=dict)
    curve: Curve = Field(default_factory=list)
    study: str | None = None
    """Its study in mlruns/optuna.db, of which the run used the first `trials`."""
    trials: int = 0
    tuning_gain: float | None = None
    """By how much its best trial beat its first, which had the defaults."""
    inputs: list[str] = Field(default_factory=list)
    """The members whose predictions it reads."""
    inputs_in_training: list[str] = Field(default_factory=list)
    """Their names when it was trained, if a blend has renamed any."""
    candidates: str | None = None
    """For a re-ranker, the digest of the candidates that it scored."""
    importances: dict[str, float] = Field(default_factory=dict)
    """For each of its main features, that feature's share of the trees' gain."""
    dual_gain: float | None = None
    """For a dual whose primal is a member: how much their blend improves on the primal."""
    weight_before_trees: float | None = None
    """Its weight in a ridge without the trees, which start from it and so take its `weight`."""
    linear_loss: float | None = None
    """What a least-squares blend of the first stage loses without it and its candidates."""
    tree_share: float | None = None
    """The share of the trees' gain that comes from its predictions."""
    unique_recall: float | None = None
    """The part of the candidates' recall that no other retriever gives."""
    droppable: bool = False
    """Whether those estimates say that it could go, together with all others so marked."""
    contribution: Contribution | None = None

    @property
    def total_seconds(self) -> float:
        return self.seconds + self.tuning_seconds

    def for_another_blend(self) -> MemberRecord:
        """Its training alone, without its scores or what was measured beside the run's others."""
        kept = {"name", "predictions", "params", "curve", "nbytes", "importances", "candidates"}
        kept |= {"seconds", "tuning_seconds", "study", "trials", "tuning_gain"}
        return MemberRecord(**self.model_dump(include=kept | {"inputs", "inputs_in_training"}))


class Timings(BaseModel):
    """Wall-clock seconds. The part of `total` that the others leave is orchestration."""

    total: float = 0.0
    reading: float = 0.0
    """Importing the numerical libraries, reading the files and splitting them."""
    training: float = 0.0
    """The time during which at least one fit was running."""
    finishing: float = 0.0
    """Stacking, and writing the submission, the model and the predictions."""
    fits: int = 0
    reused_fits: int = 0

    @property
    def orchestration(self) -> float:
        return max(0.0, self.total - self.reading - self.training - self.finishing)


class RunRecord(Scored):
    """The content of run.json. Paths are relative to the workspace, if they are inside it."""

    format: int = FORMAT
    kind: RunKind
    metric: MetricInfo = RMSE.info
    run_id: str = ""
    started: datetime
    settings: dict[str, Any]
    versions: dict[str, str]
    digests: dict[str, str] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    members: list[MemberRecord] = Field(default_factory=list)
    public_score: float | None = None
    cold_rows: int = 0
    timings: Timings = Field(default_factory=Timings)
    submission: str | None = None
    model_file: str | None = None
    mlflow_model: str | None = None
    """The folder of the logged model, if MLflow keeps it in the workspace."""
    report: str | None = None
    competition: str | None = None
    folds: str | None = None
    stages: list[StageScore] = Field(default_factory=list)
    candidates: CandidateQuality | None = None
    suggestions: list[Suggestion] = Field(default_factory=list)

    @property
    def first_stage(self) -> list[MemberRecord]:
        """The members that read no other's predictions, or all if a blend picked none of those."""
        return [member for member in self.members if not member.inputs] or self.members

    @property
    def best_alone(self) -> MemberRecord:
        """The best member of the first stage."""
        return min(self.first_stage, key=lambda member: self.metric.loss(member.cv_score))

    @property
    def trees_gain(self) -> float:
        """What the trees add to the stage before them, or 0 if there are none."""
        return next((one.gain or 0.0 for one in self.stages if one.stage == "trees"), 0.0)

    @property
    def weights(self) -> tuple[str, dict[str, float | None]]:
        """The name of the members' weights that say most, and each member's."""
        has_trees = any(member.weight_before_trees is not None for member in self.members)
        name = "weight_before_trees" if has_trees else "weight"
        return name, {member.name: getattr(member, name) for member in self.members}

    def gain_over(self, stage: StageName) -> float | None:
        """By how much the run is better than it was after this stage."""
        theirs = next((one.cv_score for one in self.stages if one.stage == stage), None)
        return gain if math.isfinite(gain := self.metric.gain(theirs, self.cv_score)) else None

    @property
    def validation(self) -> str:
        """A short name that runs share if their CV scores can be compared."""
        parts = [self.digests.get(name) for name in ("ratings", "folds", "positives")]
        if "positives" in self.digests:  # What is held out of interactions follows the test.
            parts.append(self.digests["test"])
        return digest(self.metric, *parts)[:6]


@dataclass(frozen=True)
class Run:
    """A run in its workspace."""

    workspace: Workspace
    record: RunRecord
    own_metric: Metric | None = field(default=None, compare=False)
    """The user's own metric, if the run was made in this process. A record cannot store it."""

    def __repr__(self) -> str:
        score = f"cv_{self.record.metric.slug}={self.cv_score}"
        return f"Run(name={self.name!r}, {score}, submission={self.submission!r})"

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def run_id(self) -> str:
        return self.record.run_id

    @property
    def metric(self) -> str:
        return self.record.metric.name

    @property
    def cv_score(self) -> float | None:
        return self.record.cv_score

    @property
    def test_score(self) -> float | None:
        return self.record.test_score

    @property
    def cv_rmse(self) -> float | None:
        return self.record.cv_rmse

    @property
    def test_rmse(self) -> float | None:
        return self.record.test_rmse

    @property
    def cold_rows(self) -> int:
        return self.record.cold_rows

    @property
    def models(self) -> list[MemberRecord]:
        return self.record.members

    @property
    def best_first(self) -> list[MemberRecord]:
        return sorted(self.models, key=lambda member: self.record.metric.loss(member.cv_score))

    @property
    def folder(self) -> Path:
        return self.workspace.runs / self.name

    @property
    def submission(self) -> Path | None:
        return self._locate(self.record.submission)

    @property
    def model_file(self) -> Path | None:
        return self._locate(self.record.model_file)

    @property
    def mlflow_model(self) -> Path | None:
        return self._locate(self.record.mlflow_model)

    @property
    def report(self) -> Path | None:
        return self._locate(self.record.report)

    @property
    def folds_file(self) -> Path | None:
        stored = self._locate(self.record.folds)
        return stored and stored.with_name("folds.csv")

    def known_metric(self) -> Metric | None:
        """The run's metric, or None if it was a user's function that this process lacks."""
        with suppress(InputError):
            found = self.own_metric or find_metric(self.metric)
            return found if found.info == self.record.metric else None
        return None

    def save(self) -> None:
        write_text(self.folder / "run.json", self.record.model_dump_json(indent=2))

    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        paths = ("submission", "model_file", "mlflow_model", "report", "folds_file")
        fields = {"name", "cv_score", "cv_rmse", "candidate_recall", "weight", "seconds", "params"}
        fields.add("weight_before_trees")
        steps = [{"reason": s.reason, "command": self.command(s)} for s in self.record.suggestions]
        return {
            **self.record.model_dump(include={"run_id", *Scored.model_fields} - {"predictions"}),
            "metric": self.metric,
            **{name: (path := getattr(self, name)) and str(path) for name in paths},
            "cold_rows": self.cold_rows,
            "models": [member.model_dump(mode="json", include=fields) for member in self.models],
            **self.record.model_dump(include={"stages", "candidates"}),
            "suggestions": steps,
        }

    def command(self, suggestion: Suggestion) -> str:
        """The command to paste in the present folder."""
        root, config = self.workspace.root, self._locate(suggestion.config)
        words = [suggestion.verb, *([shortest(config)] if config else []), *suggestion.arguments]
        if suggestion.config and (threads := self.record.settings.get("threads")):
            words += ["--threads", threads]  # A settings file leaves out what is about the machine.
        where = [] if root == Path.cwd() else ["--workspace", shortest(root)]
        return shlex.join(["svdstack", *map(str, words + where)])

    def competition(self) -> Competition:
        """The data as the run read it."""
        from svdstack.storage.predictions import read_competition

        return read_competition(self._stored(self.record.competition))

    def folds(self) -> Folds:
        from svdstack.storage.predictions import read_folds

        return read_folds(self._stored(self.record.folds))

    def predictions(self) -> Predictions[Submitted]:
        """What the run submits for the test, and would for the held-out rows."""
        from svdstack.storage.predictions import read_submitted

        return read_submitted(self._stored(self.record.predictions))

    def member_predictions(self, member: MemberRecord) -> Predictions[Prediction]:
        from svdstack.storage.predictions import read_member

        return read_member(self._stored(member.predictions))

    def _locate(self, stored: str | None) -> Path | None:
        return None if stored is None else self.workspace.root / stored

    def _stored(self, stored: str | None) -> Path:
        path = self._locate(stored)
        if path is None:
            raise InputError(
                f"Run {self.name} has no out-of-fold predictions. "
                "`run` and `train --folds K` store them."
            )
        if not path.is_file():
            raise InputError(f"{path}, which run {self.name} stored, is gone. Run it again.")
        return path


def all_runs(workspace: Workspace) -> list[Run]:
    """The finished runs, oldest first."""
    runs = [Run(workspace, _read(path)) for path in workspace.runs.glob("*/run.json")]
    return sorted(runs, key=lambda run: run.record.started)


def find_run(workspace: Workspace, key: str) -> Run:
    """The run with this name, or whose MLflow id starts with these four or more characters."""
    runs = all_runs(workspace)
    found = [run for run in runs if run.name == key] or [
        run for run in runs if len(key) >= 4 and run.run_id.startswith(key)
    ]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{key} starts the ids of {len(found)} runs. Give more of it.")
    hint = did_you_mean(key, [run.name for run in runs])
    raise InputError(f"There is no run {key} in {workspace.root}.{hint}")


def _read(path: Path) -> RunRecord:
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] < FORMAT:
            from svdstack.storage.legacy import upgraded_record

            fields = upgraded_record(fields)
        if fields["format"] <= FORMAT:
            # The folder names the run, so that renaming or copying it does no harm.
            return RunRecord.model_validate(fields | {"name": path.parent.name})
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Delete it to forget that run.") from None
    raise InputError(f"A newer svdstack wrote {path}. Upgrade svdstack.")
