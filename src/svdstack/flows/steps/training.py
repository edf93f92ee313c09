"""Predicting out of fold, and refitting on everything to predict the test pairs."""

from __future__ import annotations

from dataclasses import dataclass, field

from svdstack.errors import DivergenceError
from svdstack.flows.context import Context
from svdstack.jobs.candidates import Candidate
from svdstack.jobs.foreign import is_ours
from svdstack.jobs.job import Job, Result
from svdstack.models.trained.fitted import Fitted
from svdstack.tuning.trials import Trial, ranked
from svdstack.workspace.records import MemberRecord
from svdstack.workspace.stored import Predictions


@dataclass(eq=False)
class Trained:
    """A member that is ready to be blended."""

    record: MemberRecord
    predictions: Predictions
    fitted: Fitted | None = None
    trials: list[Trial] = field(default_factory=list)


def predict_out_of_fold(context: Context, candidates: list[Candidate]) -> list[Trained]:
    """Train each candidate with its best parameters, or if those diverge with the next best."""
    context.budget.trim_choices(candidates)
    keep_models = _wants_models(context, candidates)
    trained: dict[Candidate, Trained] = {}
    waiting = candidates
    while waiting:
        # Whatever the time limit, one member has to come through.
        owed = None if trained else waiting[0]
        results = _run(context, {c: _jobs(context, c, keep_models, c is owed) for c in waiting})
        waiting = []
        for candidate, fits in results.items():
            if error := next((fit.error for fit in fits if fit.state == "diverged"), None):
                if len(candidate.choices) > 1:
                    context.note(f"{candidate.name} diverged, and falls back on its next trial.")
                    del candidate.choices[0]
                    waiting.append(candidate)
                elif candidate.by_user or len(candidates) == 1:
                    raise DivergenceError(f"{candidate.name}: {error}")
                else:
                    context.warn(f"{candidate.name} is left out. {error}")
            elif all(fit.state == "done" for fit in fits):
                trained[candidate] = _assemble(context, candidate, fits)
            elif candidate is owed:
                context.warn(f"The time limit cut the training of {candidate.name} short.")
                trained[candidate] = _assemble(context, candidate, fits)
            else:
                context.note(f"The time limit came before {candidate.name} was trained.")
    if not trained:
        raise DivergenceError("Every model diverged. Lower learning_rate with --set.")
    return [trained[c] for c in context.plan.candidates if c in trained]


def describe(candidate: Candidate) -> MemberRecord:
    """What is known of a member from its tuning alone."""
    best = next(iter(ranked(candidate.trials)), None)
    return MemberRecord(
        name=candidate.name,
        params=candidate.params(candidate.choices[0]),
        cv_rmse=best.rmse if best else None,
        curve=best.curve if best else [],
        study=candidate.study,
        trials=len(candidate.trials),
        tuning_seconds=sum(trial.seconds for trial in candidate.trials),
    )


def _wants_models(context: Context, candidates: list[Candidate]) -> bool:
    foreign = [candidate.name for candidate in candidates if not is_ours(candidate.estimator)]
    if context.settings.save_model and foreign:
        context.warn(f"No model file is saved: {foreign[0]!r} is not one of svdstack's own models.")
    return context.settings.save_model and not foreign


def _jobs(context: Context, candidate: Candidate, keep_model: bool, owed: bool) -> list[Job]:
    return [
        candidate.job(
            context.problem,
            fold,
            candidate.choices[0],
            keep_model=keep_model and fold is None,
            deadline=context.budget.deadline,
            must_predict=owed,
        )
        for fold in context.problem.fits
    ]


def _run(context: Context, jobs: dict[Candidate, list[Job]]) -> dict[Candidate, list[Result]]:
    queue = [job for theirs in jobs.values() for job in theirs]
    # Fold by fold, each fold's data is laid out once. Against a deadline, whole members count.
    if not context.problem.holds_every_fold and not context.budget.limited:
        queue.sort(key=lambda job: context.problem.fits.index(job.fold))
    context.progress.stage("Training", len(queue))
    results = dict(zip((job.key for job in queue), context.dispatcher.run(queue), strict=True))
    context.problem.release()
    return {candidate: [results[job.key] for job in theirs] for candidate, theirs in jobs.items()}


def _assemble(context: Context, candidate: Candidate, fits: list[Result]) -> Trained:
    *folds, refit = fits
    record = describe(candidate)
    record.seconds = sum(fit.seconds for fit in fits)
    record.nbytes, record.curve = refit.nbytes, fits[0].curve
    out_of_fold = context.problem.gather([fit.predictions for fit in folds])
    predictions = Predictions(out_of_fold, refit.predictions)
    return Trained(record, predictions, refit.fitted, candidate.trials)
