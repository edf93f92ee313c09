"""The Prefect flows. Each step is a task that takes values and returns what it made."""

from svdstack.ensemble.members import Role
from svdstack.flows.ensembling import decide, predict_test, save_model, stack, submit
from svdstack.flows.publishing import publish, record, record_trials
from svdstack.flows.runtime import Runtime, pipeline
from svdstack.flows.training import cross_validate, make_stage, split, tune
from svdstack.flows.values import CrossValidated, Inputs, Stacked, out_of_fold
from svdstack.settings.settings import Settings
from svdstack.storage.records import Run
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.task import Task


@pipeline
def run_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """Split, tune each model, predict out of fold, stack the predictions and submit."""
    holdout = split(inputs, settings, runtime)
    members: list[CrossValidated] = []
    for role in inputs.roles:  # retrievers, then scorers, then re-rankers
        recipes, allowed = inputs.of_role(role, settings)
        stage = make_stage(holdout, role, members)
        tuned = tune(recipes, stage, allowed, runtime)
        members = members + cross_validate(tuned, stage, allowed, runtime)
        if role is Role.RETRIEVER:
            holdout = holdout.with_candidates(out_of_fold(members))
    return _deliver(stack(members, holdout, runtime), holdout, inputs.task, settings, runtime)


@pipeline
def tune_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """Tune the first role's members. A later run on the same data and folds reuses the trials."""
    holdout, role = split(inputs, settings, runtime), inputs.roles[0]
    recipes, _ = inputs.of_role(role, settings)
    tuned = tune(recipes, make_stage(holdout, role, []), settings, runtime, then_train=False)
    run = record_trials(tuned, holdout, settings, runtime)
    return publish(run, None, holdout, settings, runtime)


@pipeline
def train_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """Train one model with the given parameters, with no tuning and no stacker."""
    task = inputs.task
    holdout = split(inputs, settings, runtime) if settings.wants_folds else task.hold_out(None)
    stage = make_stage(holdout, inputs.roles[0], [])
    (member,) = cross_validate(inputs.recipes, stage, settings, runtime)
    return _deliver(Stacked([member], None, member.out_of_fold), holdout, task, settings, runtime)


@pipeline
def blend_flow(settings: Settings, inputs: Inputs, runtime: Runtime) -> Run:
    """Stack stored predictions, with no training."""
    task, members = inputs.task, inputs.members
    holdout = task.hold_out(inputs.folds).with_candidates(out_of_fold(members))
    return _deliver(stack(members, holdout, runtime), holdout, task, settings, runtime)


def _deliver(
    stacked: Stacked, holdout: Holdout, task: Task, settings: Settings, runtime: Runtime
) -> Run:
    final = decide(stacked, holdout, task, runtime)
    model_file = save_model(final, settings, runtime)
    tested = predict_test(final, holdout, task, settings, runtime)
    submission = submit(tested, task, settings, runtime)
    run = record(final, tested, submission, model_file, holdout, task, settings, runtime)
    return publish(run, final, holdout, settings, runtime)


FLOWS = {"run": run_flow, "tune": tune_flow, "train": train_flow, "blend": blend_flow}
