"""The Prefect flows. `launch.py` reads and splits the data first, so bad input starts none.

A flow's parameter is the settings as JSON, for Prefect to show. The data is in the context.
"""

from typing import Any

from prefect import flow

from svdstack.flows.context import Context
from svdstack.flows.steps.finishing import keep, save_model, save_tuned_settings, stack, submit
from svdstack.flows.steps.publishing import publish
from svdstack.flows.steps.training import describe, predict_out_of_fold
from svdstack.flows.steps.tuning import tune_members


@flow(name="svdstack-run", persist_result=False)
def run(settings: dict[str, Any]) -> None:
    """Tune each model, predict out of fold, stack the predictions and submit."""
    context = Context.current()
    candidates = context.budget.affordable(context.plan.candidates, context.note)
    tune_members(context, candidates)
    members = predict_out_of_fold(context, candidates)
    stacker, predictions = stack(context, members)
    keep(context, members, predictions)
    save_model(context, members, stacker)
    save_tuned_settings(context, candidates)
    submit(context, predictions)
    publish(context, members, predictions)


@flow(name="svdstack-tune", persist_result=False)
def tune(settings: dict[str, Any]) -> None:
    """Only the trials. A later run on the same data and folds picks them up."""
    context = Context.current()
    tune_members(context, context.plan.candidates, then_train=False)
    for candidate in context.plan.candidates:
        if not candidate.space:
            context.note(f"{candidate.name} has nothing to tune.")
        context.record.members.append(member := describe(candidate))
        context.tracker.log_member(member, candidate.trials)
    save_tuned_settings(context, context.plan.candidates)
    publish(context)


@flow(name="svdstack-train", persist_result=False)
def train(settings: dict[str, Any]) -> None:
    """One model as it is set, with no tuning and no stacker."""
    context = Context.current()
    (member,) = predict_out_of_fold(context, context.plan.candidates)
    keep(context, [member], member.predictions)
    save_model(context, [member], None)
    submit(context, member.predictions)
    publish(context, [member], member.predictions)


@flow(name="svdstack-blend", persist_result=False)
def blend(settings: dict[str, Any]) -> None:
    """Stack stored predictions, with no training."""
    context = Context.current()
    members = context.plan.trained
    stacker, predictions = stack(context, members)
    keep(context, members, predictions)
    save_model(context, members, stacker)
    submit(context, predictions)
    publish(context, members, predictions)


FLOWS = {"run": run, "tune": tune, "train": train, "blend": blend}
