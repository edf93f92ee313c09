"""Short ways from a competition to its folds, and to one fit's predictions."""

from svdstack.jobs.job import execute, holding
from svdstack.jobs.recipes import recipes_for
from svdstack.metrics.metric import RMSE
from svdstack.settings.settings import Settings
from svdstack.tasks.task import make_task


def splitter_of(competition):
    return make_task(competition, RMSE).splitter


def folds_of(competition, *how, **more):
    return splitter_of(competition).split(*how, **more)


def fit(name, pins, holdout, fold, members=()):
    """The result of one job. `members` are the out-of-fold predictions of earlier ones."""
    (recipe,) = recipes_for(Settings.of({"models": name, "set": {name: pins}}), use_preset=False)
    stage = holdout.stage(recipe.role, dict(members))
    with holding(stage):
        return execute(recipe.job(stage, fold, {}), 1)
