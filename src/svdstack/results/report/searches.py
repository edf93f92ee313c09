"""What Optuna's studies say: each member's trials in order, and which parameters mattered."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import optuna
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
from optuna.trial import FrozenTrial, TrialState

from svdstack.metrics.metric import MetricInfo
from svdstack.results.report.charts import Axis, Chart, Series
from svdstack.storage.records import MemberRecord
from svdstack.storage.workspace import Workspace
from svdstack.tuning.studies import copies, hushed

MIN_TRIALS = 8
"""With fewer, the best quarter is a single trial, and importances say nothing."""


@dataclass(frozen=True)
class Search:
    member: MemberRecord
    history: Chart
    best: FrozenTrial
    pruned: int
    failed: int
    importances: dict[str, float]


def searches(
    workspace: Workspace, members: Sequence[MemberRecord], info: MetricInfo
) -> list[Search]:
    """For each member with a complete trial, from the trials that its run used."""
    studies = copies(workspace, members)
    with hushed():
        found = [_search(member, studies[member.name].trials, info) for member in members]
    return list(filter(None, found))


def _search(member: MemberRecord, trials: list[FrozenTrial], info: MetricInfo) -> Search | None:
    def scores(state: TrialState) -> list[tuple[int, float]]:
        return [(trial.number, trial.value or 0.0) for trial in trials if trial.state == state]

    complete, pruned = scores(TrialState.COMPLETE), scores(TrialState.PRUNED)
    if not complete:
        return None
    numbers, values = zip(*complete, strict=True)
    records = list(itertools.accumulate(values, partial(min, key=info.loss)))
    ends = [*numbers[1:], trials[-1].number]
    stairs = [(n, best) for *span, best in zip(numbers, ends, records, strict=True) for n in span]
    # A few wild trials would flatten the rest, so the axis stops short of the worst quarter.
    shown = sorted((value for _, value in complete + pruned), key=info.loss)
    history = Chart.of(
        Series("faint", pruned, line=False),
        Series("blend", stairs, dots=False),
        Series("member", complete, line=False),
        y=Axis.over([values[0], *shown[: len(shown) - len(shown) // 4]]),
    )
    failed = len(trials) - len(complete) - len(pruned)
    best = trials[numbers[values.index(records[-1])]]
    return Search(member, history, best, len(pruned), failed, _importances(trials, info))


def _importances(trials: list[FrozenTrial], info: MetricInfo) -> dict[str, float]:
    """PED-ANOVA sets the best trials against all. Pruned and failed ones count as not the best."""
    if len(trials) < MIN_TRIALS or len(trials[-1].params) < 2:
        return {}
    losses = {t.number: info.loss(t.value) for t in trials if t.state == TrialState.COMPLETE}
    study = optuna.create_study()
    study.add_trials(
        optuna.trial.create_trial(
            params=trial.params,
            distributions=trial.distributions,
            value=losses.get(trial.number, max(losses.values()) + trial.number + 1),
        )
        for trial in trials
    )
    with warnings.catch_warnings(action="ignore"):  # about ties, and small samples
        evaluator = PedAnovaImportanceEvaluator(target_quantile=0.25)
        return get_param_importances(study, evaluator=evaluator)
