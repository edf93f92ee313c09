"""Before the flow: read the files, and refuse a run that cannot train or exceeds the memory."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec

from svdstack.data.text_model import check_is_installed
from svdstack.ensemble.members import Role
from svdstack.errors import InputError
from svdstack.flows.values import Inputs
from svdstack.io.competition import Competition
from svdstack.io.loading import load_competition
from svdstack.jobs.foreign import is_ours, reads_history
from svdstack.jobs.progress import Progress
from svdstack.jobs.recipes import Recipe, applicable, largest, recipes_for
from svdstack.jobs.text_vectors import with_text_vectors
from svdstack.memory import available_memory
from svdstack.metrics.metric import RMSE
from svdstack.settings.settings import Settings
from svdstack.splitting.folds import PROBE_FROM, PROBE_ROWS, check_split, read_folds
from svdstack.splitting.schemes import most_lists
from svdstack.splitting.sequential import check_horizon
from svdstack.storage.records import RunKind
from svdstack.storage.workspace import Workspace
from svdstack.tasks.stage import RATINGS_KEPT
from svdstack.tasks.task import Task, checked_task


def prepare(kind: RunKind, settings: Settings, progress: Progress) -> Inputs:
    recipes = recipes_for(settings, use_preset=kind != "train")
    metric, rounded = settings.chosen_metric() or RMSE, settings.read.round_to_scale
    competition = _read(settings)
    if settings.text_model:
        model, workspace = settings.text_model, Workspace.at(settings.workspace)
        competition = with_text_vectors(competition, model, workspace, progress, settings.n_threads)
    task = checked_task(competition, metric, rounded, settings.features or ())
    notes = list(competition.notes)
    if not settings.metric and (hint := task.evaluator.hint()):
        notes.append(hint)
    tuned = _worth_tuning(task, settings) if kind != "train" else {}
    if tuned:
        recipes = [r.pinning(tuned[r.name]) if r.name in tuned else r.untuned() for r in recipes]
    recipes = applicable(recipes, task, notes.append)
    if tuned and (names := ", ".join(recipe.name for recipe in recipes if recipe.space)):
        notes.append(f"To save time the trials go to {names}. --trials N tunes all.")
    notes += _check_inputs_are_used(task, recipes, settings)

    n_ratings, used = len(competition.ratings), settings.described()
    folds, n_folds, held_out = None, 0, 0
    if settings.fold_file is not None:
        folds = read_folds(settings.fold_file, competition.without_history())
        folds = task.splitter.given(folds, settings.split, settings.fold_seed)
        n_folds, held_out = folds.n_folds, n_ratings
    elif kind != "train" or settings.wants_folds:
        check_split(competition.ratings.pairs, settings.split, settings.n_folds)
        check_horizon(competition, settings.horizon)
        probe = uses_a_probe(task, settings)
        n_folds, held_out = (
            (1, min(PROBE_ROWS, n_ratings)) if probe else (settings.n_folds, n_ratings)
        )
    if kind != "tune":
        check_candidates_fit(task, recipes, n_folds)
    fits = 1
    if not settings.scheduler:
        room = fits_in_memory(competition, recipes, n_folds, held_out, settings.n_trials > 0)
        fits = 1 if n_ratings >= PROBE_FROM else room
    if n_ratings >= PROBE_FROM:
        notes.append(f"With {n_ratings:,} ratings, one fit at a time takes every thread.")

    if kind == "train":
        del used["preset"]
    else:
        used["trials"] = settings.n_trials
    for note in notes:
        progress.note(note)
    return Inputs(task, folds, used, recipes=recipes, fits_at_once=fits)


def _worth_tuning(task: Task, settings: Settings) -> Mapping[str, Mapping[str, object]]:
    """The members that the preset tunes on large data, or {} if tuning is not limited to some."""
    policies = settings.chosen_preset.tuning_policies
    n_rows, traits = len(task.competition.ratings), task.traits
    reached = [one for one in policies if n_rows >= one.from_rows and traits.isdisjoint(one.unless)]
    asked = settings.trials is not None or settings.models or settings.search
    return reached[-1].tuned if reached and not asked else {}


def _check_inputs_are_used(task: Task, recipes: list[Recipe], settings: Settings) -> list[str]:
    """Refuses what was given and no member reads. Context that was only found gets a note."""
    ours = [recipe.estimator for recipe in recipes if is_ours(recipe.estimator)]
    names = ", ".join(recipe.name for recipe in recipes)
    data = task.competition
    reader = "content" if task.has_retrievers else "bayesian-svdpp"
    if not any(estimator.reads_side_features for estimator in ours):
        for side in ("user", "item"):
            if getattr(data, f"{side}_features"):
                raise InputError(
                    f"--{side}-features is not used by {names}. Drop it, or name {reader} or "
                    "boosted among the --models."
                )
    if settings.features and not any(recipe.role is Role.RERANKER for recipe in recipes):
        raise InputError(
            f"features= is not used by {names}. Drop it, or name boosted among the models."
        )
    # Among interactions, history is more rows, which every member learns from.
    has_history = settings.history is not None and not task.has_retrievers
    if has_history and not any(reads_history(recipe.estimator) for recipe in recipes):
        raise InputError(
            f"--history is not used by {names}. Drop it, or name svdpp among the --models."
        )
    asked = any(recipe.with_context for recipe in recipes)
    if not data.layout.context or asked or any(e.reads_context for e in ours):
        return []
    if settings.read.context_names:
        raise InputError(
            f"--context is not used by {names}. Drop it, or name boosted among the --models."
        )
    return [f"The context is not used by {names}. boosted would use it."]


def uses_a_probe(task: Task, settings: Settings) -> bool:
    preset = settings.chosen_preset
    least = None if task.traits.intersection(preset.probe_unless) else preset.probe_from
    return len(task.competition.ratings) >= (least or PROBE_FROM) and settings.folds is None


def _read(settings: Settings) -> Competition:
    if settings.train is None:
        raise InputError("Give the ratings with --train, or as train in a competition.toml.")
    asked = settings.test is not None or settings.sample_submission is not None
    if settings.out and not (asked or settings.list_length):
        raise InputError("--out needs pairs to predict: give --test or --sample-submission.")
    if settings.scheduler and not find_spec("prefect_dask"):
        raise InputError(
            '--scheduler needs Dask, which `pip install ".[dask]"` in svdstack\'s checkout adds.'
        )
    if settings.text_model:
        check_is_installed()
    data = load_competition(
        *settings.sources(),
        options=settings.read,
        test_pairs=settings.test_pairs,
        later_rows=settings.later_rows,
        lists=settings.list_length,
    )
    if settings.out and data.template is not None:
        data.template.text.check_path(settings.out)
    return data


_BYTES_PER_LAID_OUT_RATING = 40
_BYTES_PER_STACKED_ROW = 160
_BYTES_PER_LISTED_ITEM = 12  # a member's item and score, and the copies on their way to the cache
_BYTES_PER_CANDIDATE, _BYTES_FOR_TREES, _BYTES_PER_SCORE = 24, 48, 5


def check_candidates_fit(task: Task, recipes: list[Recipe], n_folds: int) -> None:
    """Refuse a run whose held-out lists and their candidates would not fit in memory.

    The test's users do not count, since they are answered a block at a time.
    """
    if not (n_folds and task.depth):
        return
    data, depth, length = task.competition, task.depth, task.metric.length
    roles = [recipe.role for recipe in recipes]
    n_lists = min(n_folds * data.n_users, most_lists(length))
    n_retrievers = roles.count(Role.RETRIEVER)
    # Retrievers propose many of the same items.
    n_candidates = min(data.n_items, int(depth.proposed * n_retrievers**0.5))
    each = _BYTES_PER_CANDIDATE + _BYTES_PER_STACKED_ROW + _BYTES_PER_SCORE * len(recipes)
    if Role.RERANKER in roles:
        each += _BYTES_FOR_TREES + _BYTES_PER_SCORE * n_retrievers
    needed = n_lists * (_BYTES_PER_LISTED_ITEM * n_retrievers * depth.kept + n_candidates * each)
    if needed > (free := available_memory()):
        raise InputError(
            f"Validating lists of {length:,} items needs about {needed / 1e9:.1f} GB of memory, "
            f"and {free / 1e9:.1f} GB is free. Give a --metric with shorter lists, or fewer "
            "--models."
        )


def fits_in_memory(
    data: Competition, recipes: list[Recipe], n_folds: int, held_out: int, tuned: bool
) -> int:
    """How many fits of the largest member memory holds at once. Refuses if it is none."""
    n_ratings = len(data.ratings)
    needs = {
        recipe.name: (largest(recipe) if tuned else recipe.estimator).memory(
            n_ratings, data.n_users, data.n_items
        )
        for recipe in recipes
        if is_ours(recipe.estimator)
    }
    name = max(needs, key=needs.__getitem__, default=recipes[0].name)
    one_fit = needs.get(name, _BYTES_PER_LAID_OUT_RATING * n_ratings)
    laid_out = min(n_ratings * n_folds, RATINGS_KEPT)
    shared = _BYTES_PER_LAID_OUT_RATING * laid_out + _BYTES_PER_STACKED_ROW * held_out
    free = available_memory()
    if shared + one_fit > free:
        raise InputError(
            f"Training {name} on these ratings needs about {(shared + one_fit) / 1e9:.1f} GB more "
            f"memory, and {free / 1e9:.1f} GB is free. Use fewer factors or another model."
        )
    return int((free - shared) // one_fit)
