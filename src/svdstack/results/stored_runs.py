"""The task and the holdout of a finished run, made again from what it stored."""

from collections.abc import Sequence

from svdstack.ensemble.members import Prediction
from svdstack.features.foreign import FeatureFunction
from svdstack.metrics.metric import RMSE
from svdstack.metrics.registry import list_metric
from svdstack.storage.records import Run
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.task import Task, make_task


def stored_task(run: Run, functions: Sequence[FeatureFunction] = ()) -> Task:
    """If the metric was the user's and this process lacks it, one of the same form stands in."""
    data, metric = run.competition(), run.known_metric()
    if metric is None:
        lengths = (1,) if data.groups else run.predictions().test.shape[1:]
        metric = list_metric("recall", lengths[0]) if lengths else RMSE
    return make_task(data, metric, bool(run.record.settings.get("round_to_scale")), functions)


def stored_holdout(
    run: Run, functions: Sequence[FeatureFunction] = ()
) -> tuple[Holdout, dict[str, Prediction]]:
    """The holdout with the run's candidates, and each member's out-of-fold predictions."""
    members = {one.name: run.member_predictions(one).out_of_fold for one in run.models}
    return stored_task(run, functions).hold_out(run.folds()).with_candidates(members), members
