"""The steps that lead to the members' predictions: split, tune and cross-validate."""

from __future__ import annotations

from dataclasses import replace

from svdstack.ensemble.members import Prediction, Role, average_models, average_predictions
from svdstack.errors import DivergenceError
from svdstack.fingerprints import digest
from svdstack.flows.preparing import uses_a_probe
from svdstack.flows.runtime import Runtime, step
from svdstack.flows.values import CrossValidated, Inputs, out_of_fold
from svdstack.jobs.dispatch import Dispatcher
from svdstack.jobs.foreign import is_ours
from svdstack.jobs.job import Job, Result
from svdstack.jobs.recipes import Recipe
from svdstack.memory import return_freed_memory
from svdstack.services.mlflow_tracking import Mirror
from svdstack.settings.settings import Settings
from svdstack.storage.records import Trial
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.stage import Stage

FEATURES_TO_RECORD = 20


@step
def split(inputs: Inputs, settings: Settings, runtime: Runtime) -> Holdout:
    """Make folds that resemble the test file, unless some were given."""
    task, probe = inputs.task, uses_a_probe(inputs.task, settings)
    folds = inputs.folds or task.splitter.split(
        settings.split, settings.n_folds, settings.fold_seed, probe=probe, horizon=settings.horizon
    )
    holdout = task.hold_out(folds)
    for note in holdout.notes:
        runtime.journal.note(note)
    return holdout


def make_stage(holdout: Holdout, role: Role, members: list[CrossValidated]) -> Stage:
    """The stage for a role. It is a Prefect task only if it builds on earlier members."""
    return add_features(holdout, role, members) if members else holdout.stage(role, {})


@step
def add_features(holdout: Holdout, role: Role, members: list[CrossValidated]) -> Stage:
    """The rows for this role, with their features and these members' predictions."""
    stage = holdout.stage(role, out_of_fold(members))
    return_freed_memory()
    return stage


@step
def tune(
    recipes: list[Recipe],
    stage: Stage,
    settings: Settings,
    runtime: Runtime,
    then_train: bool = True,
) -> list[Recipe]:
    """The recipes with their trials, and their choices of parameters from the best down.

    With `then_train`, a time limit drops those that could not be trained afterwards.
    """
    if why := stage.why_not:
        if recipes[0].named:
            raise recipes[0].refusal(why)
        runtime.journal.note(f"{recipes[0].name} is skipped: {why}.")
        return []
    budget = runtime.budget(settings, stage)
    recipes = budget.affordable(recipes) if then_train else recipes
    if not settings.n_trials or not any(recipe.space for recipe in recipes):
        return recipes
    from svdstack.tuning.search import Search  # Untuned runs never import Optuna.

    sample, folds = stage.smaller() if stage.smaller else stage, stage.training.split.folds
    if (share := sample.training.n_rows / stage.training.n_rows) < 1:
        runtime.journal.note(f"Tuning uses {share:.0%} of the users.")
    train = runtime.record.settings.get("train")

    def log(member: str, trial: Trial) -> None:
        runtime.tracker.submit(Mirror.log_trial, member, trial)

    about = {"train": train, "rows": stage.training.n_rows, "folds": folds and folds.reason}
    search = Search(sample, share, settings.n_trials, settings.seed, runtime.dispatcher, log, about)
    return search.run(
        recipes, runtime.workspace, lambda tuned: budget.tuning_deadline(tuned * then_train)
    )


@step
def cross_validate(
    recipes: list[Recipe], stage: Stage, settings: Settings, runtime: Runtime
) -> list[CrossValidated]:
    """Train each on every fold and then on everything, with its best parameters that converge."""
    budget, journal = runtime.budget(settings, stage), runtime.journal
    foreign = next((recipe.name for recipe in recipes if not is_ours(recipe.estimator)), None)
    if foreign and settings.save_model:
        journal.warn(f"No model file is saved: {foreign!r} is not one of svdstack's own models.")
    if settings.features and settings.save_model and stage.is_first:
        journal.warn("No model file is saved: it cannot hold the functions of features=.")

    done: dict[int, CrossValidated] = {}
    waiting = budget.trimmed(recipes)
    while waiting:
        # Whatever the time limit, one member has to come through.
        owed = waiting[0] if stage.is_first and not done else None
        jobs = {
            r: r.jobs(stage, r.choices[0], deadline=budget.deadline, must_predict=r is owed)
            for r in waiting
        }
        waiting = []
        for recipe, fits in _run(jobs, stage, runtime.dispatcher, budget.limited).items():
            if error := next((fit.error for fit in fits if fit.state == "diverged"), None):
                if len(recipe.choices) > 1:
                    journal.note(f"{recipe.name} diverged, and falls back on its next trial.")
                    waiting.append(replace(recipe, choices=recipe.choices[1:]))
                elif recipe.by_user or recipe.named:
                    raise DivergenceError(f"{recipe.name}: {error}")
                else:
                    journal.warn(f"{recipe.name} is left out. {error}")
            elif all(fit.state == "done" for fit in fits):
                done[recipe.place] = _assemble(recipe, stage, jobs[recipe], fits)
            elif recipe is owed:
                journal.warn(f"The time limit cut the training of {recipe.name} short.")
                done[recipe.place] = _assemble(recipe, stage, jobs[recipe], fits)
            else:
                journal.note(f"The time limit came before {recipe.name} was trained.")
    if not done and stage.is_first:
        raise DivergenceError("Every model diverged. The warnings say what to try for each.")
    return [done[place] for place in sorted(done)]


def _run(
    jobs: dict[Recipe, list[Job]], stage: Stage, dispatcher: Dispatcher, hurried: bool
) -> dict[Recipe, list[Result]]:
    queue = [job for theirs in jobs.values() for job in theirs]
    # Fold by fold, each fold's data is laid out once. Against a deadline, whole members count.
    if not stage.training.holds_every_fold and not hurried:
        queue.sort(key=lambda job: stage.training.folds.index(job.fold))
    dispatcher.progress.stage("Training", len(queue))
    results = dict(zip((job.key for job in queue), dispatcher.run(stage, queue), strict=True))
    stage.training.release()
    return {recipe: [results[job.key] for job in theirs] for recipe, theirs in jobs.items()}


def _assemble(recipe: Recipe, stage: Stage, jobs: list[Job], fits: list[Result]) -> CrossValidated:
    """`fits` are the results of `jobs`, which are in the order of `recipe.jobs`."""
    n_each = len(stage.training.folds)
    *folds, refits = (fits[n::n_each] for n in range(n_each))
    record = recipe.record(stage.metric.info)
    record.seconds = sum(fit.seconds for fit in fits)
    record.nbytes = sum(fit.nbytes or 0 for fit in refits) or None
    record.curve, record.inputs = fits[0].curve or record.curve, list(stage.inputs)
    record.importances = dict(list(refits[0].importances.items())[:FEATURES_TO_RECORD])
    record.candidates = stage.candidates
    models = [fit.fitted for fit in refits if fit.fitted]
    whole = all(fit.state == "done" for fit in fits)
    return CrossValidated(
        record,
        stage.validation.gather([_average(seeds) for seeds in folds]),
        average_models(models) if models else None,
        None if models else _average(refits),
        digest(*(job.key for job in jobs)) if whole else None,
        recipe.trials,
        recipe.choices[0],
    )


def _average(seeds: list[Result]) -> Prediction:
    return average_predictions([fit.predictions for fit in seeds if fit.predictions is not None])
