"""The Prefect flows. Each step is a task that takes values and returns what it made."""

from svdstack.flows.blending import decide, stack
from svdstack.flows.finishing import save_model, submit
from svdstack.flows.publishing import publish, record, record_trials
from svdstack.flows.runtime import Runtime, pipeline
from svdstack.flows.training import cross_validate, rows_for, split, tune
from svdstack.flows.values import CrossValidated, Inputs, Stacked
from svdstack.jobs.problem import Problem
from svdstack.settings.settings import Settings
from svdstack.storage.records import Run


@pipeline
def run_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """Split, tune each model, predict out of fold, stack the predictions and submit."""
    problem = split(inputs, settings, runtime)
    members: list[CrossValidated] = []
    for recipes, allowed in inputs.tiers(settings):  # Trees come last, and read the others.
        rows = rows_for(recipes, problem, members)
        tuned = tune(recipes, rows, allowed, runtime)
        members = members + cross_validate(tuned, rows, allowed, runtime)
    blend = stack(members, problem, runtime)
    return _deliver(blend, problem, settings, runtime)


@pipeline
def tune_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """Only the trials. A later run on the same data and folds picks them up."""
    problem = split(inputs, settings, runtime)
    recipes, _ = inputs.tiers(settings)[0]  # Trees are tuned in a run, once the others predict.
    rows = rows_for(recipes, problem, [])
    recipes = tune(recipes, rows, settings, runtime, then_train=False)
    return publish(
        record_trials(recipes, problem, settings, runtime), None, problem, settings, runtime
    )


@pipeline
def train_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """One model as it is set, with no tuning and no stacker."""
    problem = split(inputs, settings, runtime) if settings.wants_folds else inputs.problem(None)
    rows = rows_for(inputs.recipes, problem, [])
    (member,) = cross_validate(inputs.recipes, rows, settings, runtime)
    return _deliver(Stacked([member], None, member.predictions), problem, settings, runtime)


@pipeline
def blend_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """Stack stored predictions, with no training."""
    problem = inputs.problem(inputs.folds)
    return _deliver(stack(inputs.members, problem, runtime), problem, settings, runtime)


def _deliver(blend: Stacked, problem: Problem, settings: Settings, runtime: Runtime) -> Run:
    final = decide(blend, problem, runtime)
    model_file = save_model(final, problem, settings, runtime)
    submission = submit(final, problem, settings, runtime)
    run = record(final, submission, model_file, problem, settings, runtime)
    return publish(run, final, problem, settings, runtime)


FLOWS = {"run": run_flow, "tune": tune_flow, "train": train_flow, "blend": blend_flow}
