"""The parts of a run's record that say what helped. A run of an earlier release has none."""

from typing import Literal

from pydantic import BaseModel

StageName = Literal["baseline", "best_member", "ridge", "trees", "decision_rule"]


class StageScore(BaseModel):
    """The cross-validated score of the run, had it ended after this stage."""

    stage: StageName
    label: str
    cv_score: float | None
    gain: float | None = None
    """By how much it is better than the stage before."""


class CandidateQuality(BaseModel):
    """What all the retrievers' candidates together leave to the later stages."""

    recall: float
    per_list: float
    best_score: float | None
    """The score if every list had its positives first."""


class Contribution(BaseModel):
    """What the run loses when the later stages are refitted without a member."""

    loss: float
    noise: float | None
    """Half the width of the loss's 95% interval, over the sample and the trees' seed."""

    @property
    def verdict(self) -> str:
        if self.noise is None or abs(self.loss) <= self.noise:
            return "within noise"
        return "helps" if self.loss > 0 else "hurts"


class Suggestion(BaseModel):
    """What to try next. `Run.command` spells it out for the present folder."""

    reason: str
    verb: str = "run"
    config: str | None = None
    """A file of settings, relative to the workspace."""
    arguments: list[str] = []
