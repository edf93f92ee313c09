"""The steps that write what a user takes away: the model file and the submission."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from svdstack.ensemble.ensemble import Ensemble
from svdstack.flows.runtime import Runtime, step
from svdstack.flows.values import Final
from svdstack.jobs.problem import Problem
from svdstack.settings.settings import Settings
from svdstack.storage.outputs import model_path


def blend_of(final: Final, problem: Problem) -> Ensemble | None:
    """What goes in the model file, if every member has a model to put in it."""
    blend = final.stacked
    fitted = {member.record.name: member.fitted for member in blend.members if member.fitted}
    if len(fitted) < len(blend.members):
        return None
    data = problem.competition
    if not any(member.reads_context for member in fitted.values()):
        data = replace(
            data, ratings=replace(data.ratings, pairs=replace(data.ratings.pairs, context={}))
        )
    inputs = {m.record.name: tuple(m.record.inputs) for m in blend.members if m.record.inputs}
    parts = (
        blend.stacker,
        data.layout,
        inputs,
        problem.metric.submits,
        final.decision,
        final.probabilities,
    )
    return problem.as_blend(data.users, data.items, data.ratings, fitted, *parts)


@step
def save_model(final: Final, problem: Problem, settings: Settings, runtime: Runtime) -> Path | None:
    """Write the model file, if there can be one."""
    if (blend := blend_of(final, problem)) is None:
        return None
    path = settings.save or model_path(runtime.workspace, runtime.opening.name)
    with runtime.finishing("Saving the model"):
        blend.write(path)
    return path


@step
def submit(final: Final, problem: Problem, settings: Settings, runtime: Runtime) -> Path | None:
    """Write the submission, which is checked against the sample before it is put in place."""
    template = problem.competition.template
    if template is None:
        return None
    path = settings.out or runtime.workspace.submissions / (
        runtime.opening.name + template.text.suffix
    )
    with runtime.finishing("Writing the submission"):
        problem.write(final.submitted.test, path)
    return path
