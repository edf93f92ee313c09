"""The steps that lead to the members' predictions: split, tune and cross-validate."""

from __future__ import annotations

from dataclasses import replace

from svdstack.errors import DivergenceError
from svdstack.flows.preparing import uses_a_probe
from svdstack.flows.runtime import Runtime, step
from svdstack.flows.values import CrossValidated, Inputs
from svdstack.jobs.dispatch import Dispatcher
from svdstack.jobs.foreign import is_ours
from svdstack.jobs.job import Job, Result
from svdstack.jobs.problem import Problem
from svdstack.jobs.recipes import Recipe
from svdstack.jobs.rows import MIN_HITS
from svdstack.services.mlflow_tracking import Mirror
from svdstack.settings.settings import Settings
from svdstack.storage.predictions import Predictions
from svdstack.storage.records import Trial

FEATURES_TO_RECORD = 20


@step
def split(inputs: Inputs, settings: Settings, runtime: Runtime) -> Problem:
    """Make folds that resemble the test file, unless some were given."""
    competition, probe = inputs.competition, uses_a_probe(inputs.competition, settings)
    folds = inputs.folds or competition.make_folds(
        settings.split, settings.n_folds, settings.fold_seed, probe=probe
    )
    problem = inputs.problem(folds)
    for note in problem.notes:
        runtime.journal.note(note)
    return problem


def rows_for(recipes: list[Recipe], problem: Problem, members: list[CrossValidated]) -> Problem:
    return (
        inform(problem, recipes[0].tier, members)
        if members or recipes[0].reads_members
        else problem
    )


@step
def inform(problem: Problem, tier: int, members: list[CrossValidated]) -> Problem:
    """The problem for a tier that builds on these members' candidates or predictions."""
    return problem.rows_for(tier, {member.record.name: member.predictions for member in members})


@step
def tune(
    recipes: list[Recipe],
    problem: Problem,
    settings: Settings,
    runtime: Runtime,
    then_train: bool = True,
) -> list[Recipe]:
    """The recipes with their trials, and their choices of parameters from the best down.

    With `then_train`, a time limit drops those that could not be trained afterwards.
    """
    if recipes[0].reads_members and not problem.teaches_trees:
        why = f"trees need {MIN_HITS} true held-out rows, and as many false ones"
        if recipes[0].named:
            raise recipes[0].refusal(why)
        runtime.journal.note(f"{recipes[0].name} is skipped: {why}.")
        return []
    budget = runtime.budget(settings, problem, recipes)
    recipes = budget.affordable(recipes) if then_train else recipes
    if not settings.n_trials or not any(recipe.space for recipe in recipes):
        return recipes
    from svdstack.tuning.search import Search  # Untuned runs never import Optuna.

    sample = problem.for_tuning()
    if (share := len(sample) / len(problem)) < 1:
        runtime.journal.note(f"Tuning uses {share:.0%} of the users.")
    assert problem.folds
    train = runtime.opening.settings.get("train")

    def log(member: str, trial: Trial) -> None:
        runtime.tracker.submit(Mirror.log_trial, member, trial)

    about = {"train": train, "rows": len(problem), "folds": problem.folds.reason}
    search = Search(sample, share, settings.n_trials, settings.seed, runtime.dispatcher, log, about)
    return search.run(
        recipes, runtime.workspace, lambda tuned: budget.tuning_deadline(tuned * then_train)
    )


@step
def cross_validate(
    recipes: list[Recipe], problem: Problem, settings: Settings, runtime: Runtime
) -> list[CrossValidated]:
    """Train each on every fold and then on everything, with its best parameters that converge."""
    budget, journal = runtime.budget(settings, problem, recipes), runtime.journal
    keep_models = budget.keep_models
    if settings.save_model and not keep_models:
        foreign = next(recipe.name for recipe in recipes if not is_ours(recipe.estimator))
        journal.warn(f"No model file is saved: {foreign!r} is not one of svdstack's own models.")

    done: dict[int, CrossValidated] = {}
    waiting = budget.trimmed(recipes)
    while waiting:
        # Whatever the time limit, one member has to come through.
        owed = None if done or problem.follows_others else waiting[0]
        jobs = {
            r: r.jobs(
                problem, r.choices[0], keep_models, deadline=budget.deadline, must_predict=r is owed
            )
            for r in waiting
        }
        waiting = []
        for recipe, fits in _run(jobs, problem, runtime.dispatcher, budget.limited).items():
            if error := next((fit.error for fit in fits if fit.state == "diverged"), None):
                if len(recipe.choices) > 1:
                    journal.note(f"{recipe.name} diverged, and falls back on its next trial.")
                    waiting.append(replace(recipe, choices=recipe.choices[1:]))
                elif recipe.by_user or recipe.named:
                    raise DivergenceError(f"{recipe.name}: {error}")
                else:
                    journal.warn(f"{recipe.name} is left out. {error}")
            elif all(fit.state == "done" for fit in fits):
                done[recipe.place] = _assemble(recipe, problem, fits)
            elif recipe is owed:
                journal.warn(f"The time limit cut the training of {recipe.name} short.")
                done[recipe.place] = _assemble(recipe, problem, fits)
            else:
                journal.note(f"The time limit came before {recipe.name} was trained.")
    if not done and not problem.follows_others:
        raise DivergenceError("Every model diverged. The warnings say what to try for each.")
    return [done[place] for place in sorted(done)]


def _run(
    jobs: dict[Recipe, list[Job]], problem: Problem, dispatcher: Dispatcher, hurried: bool
) -> dict[Recipe, list[Result]]:
    queue = [job for theirs in jobs.values() for job in theirs]
    # Fold by fold, each fold's data is laid out once. Against a deadline, whole members count.
    if not problem.holds_every_fold and not hurried:
        queue.sort(key=lambda job: problem.fits.index(job.fold))
    dispatcher.progress.stage("Training", len(queue))
    results = dict(zip((job.key for job in queue), dispatcher.run(problem, queue), strict=True))
    problem.release()
    return {recipe: [results[job.key] for job in theirs] for recipe, theirs in jobs.items()}


def _assemble(recipe: Recipe, problem: Problem, fits: list[Result]) -> CrossValidated:
    """`fits` are in the order of `recipe.jobs`."""
    *folds, refits = (fits[n :: len(problem.fits)] for n in range(len(problem.fits)))
    record = recipe.record(problem.metric.info)
    record.seconds = sum(fit.seconds for fit in fits)
    record.nbytes = sum(fit.nbytes or 0 for fit in refits) or None
    record.curve, record.inputs = fits[0].curve or record.curve, problem.informants
    record.importances = dict(list(refits[0].importances.items())[:FEATURES_TO_RECORD])
    record.candidates = problem.rows_digest
    answers = ([fit.predictions for fit in seeds] for seeds in (*folds, refits))
    *by_fold, test = map(problem.averaged, answers)
    fitted, *more = (fit.fitted for fit in refits)
    if fitted and more:
        fitted = problem.joined([fitted, *filter(None, more)])
    predictions = Predictions(problem.gather(by_fold), test)
    return CrossValidated(record, predictions, fitted, recipe.trials, recipe.choices[0])
