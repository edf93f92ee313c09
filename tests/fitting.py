"""Short ways from a competition to its folds, and to one fit's predictions."""

from importlib.util import find_spec

from svdstack.ensemble.members import Role
from svdstack.jobs.job import execute, holding
from svdstack.jobs.recipes import recipes_for
from svdstack.metrics.metric import RMSE
from svdstack.models.registry import create, named
from svdstack.settings.settings import Settings
from svdstack.tasks.task import make_task

RETRIEVERS = [name for name in named(Role.RETRIEVER) if name != "sasrec" or find_spec("torch")]


def quick_pins(name):
    """Settings that make a retriever's fit short."""
    if name == "sasrec":
        return {"n_factors": 16, "n_layers": 1, "n_epochs": 4, "learning_rate": 0.02}
    return {"n_factors": 16} if hasattr(create(name), "n_factors") else {}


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
