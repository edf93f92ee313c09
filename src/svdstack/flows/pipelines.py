"""The Prefect flows. Each step is a task that takes values and returns what it made."""

from prefect import flow

from svdstack.flows.finishing import save_model, stack, submit
from svdstack.flows.publishing import publish, record, record_trials
from svdstack.flows.runtime import Runtime
from svdstack.flows.training import cross_validate, split, tune
from svdstack.flows.values import Inputs, Stacked
from svdstack.jobs.problem import Problem
from svdstack.settings.settings import Settings
from svdstack.workspace.records import Run

pipeline = flow(persist_result=False, validate_parameters=False)


@pipeline
def run_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """Split, tune each model, predict out of fold, stack the predictions and submit."""
    problem = split(inputs, settings, runtime)
    recipes = tune(inputs.recipes, problem, settings, runtime)
    members = cross_validate(recipes, problem, settings, runtime)
    blend = stack(members, problem, runtime)
    return _deliver(blend, problem, settings, runtime)


@pipeline
def tune_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """Only the trials. A later run on the same data and folds picks them up."""
    problem = split(inputs, settings, runtime)
    recipes = tune(inputs.recipes, problem, settings, runtime, then_train=False)
    return publish(record_trials(recipes, problem, settings, runtime), None, problem, runtime)


@pipeline
def train_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """One model as it is set, with no tuning and no stacker."""
    whole = Problem(inputs.competition, None, inputs.metric)
    problem = split(inputs, settings, runtime) if settings.wants_folds else whole
    (member,) = cross_validate(inputs.recipes, problem, settings, runtime)
    return _deliver(Stacked([member], None, member.predictions), problem, settings, runtime)


@pipeline
def blend_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """Stack stored predictions, with no training."""
    problem = Problem(inputs.competition, inputs.folds, inputs.metric)
    return _deliver(stack(inputs.members, problem, runtime), problem, settings, runtime)


def _deliver(blend: Stacked, problem: Problem, settings: Settings, runtime: Runtime) -> Run:
    model_file = save_model(blend, problem, settings, runtime)
    submission = submit(blend, problem, settings, runtime)
    run = record(blend, submission, model_file, problem, settings, runtime)
    return publish(run, blend, problem, runtime)


FLOWS = {"run": run_flow, "tune": tune_flow, "train": train_flow, "blend": blend_flow}
