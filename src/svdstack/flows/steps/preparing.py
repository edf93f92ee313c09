"""Before any training: read the files, split them, and see what fits in this machine."""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from svdstack.errors import InputError
from svdstack.features.splits import PROBE_FROM, Folds
from svdstack.files.competition import Competition, load_competition
from svdstack.files.fold_file import read_folds
from svdstack.jobs.candidates import Candidate, applicable, candidates_for, largest
from svdstack.jobs.foreign import is_ours
from svdstack.jobs.problem import RATINGS_KEPT, Problem
from svdstack.models.threads import usable_threads
from svdstack.settings.presets import PRESETS
from svdstack.settings.settings import SOURCES, Settings
from svdstack.workspace.folders import shortest
from svdstack.workspace.records import Kind

if TYPE_CHECKING:
    from svdstack.flows.steps.training import Trained

TUNING_SAMPLE = 4_000_000
_BYTES_PER_LAID_OUT_RATING = 40
_BYTES_PER_STACKED_ROW = 160


@dataclass(eq=False)
class Plan:
    problem: Problem
    tuning_problem: Problem
    notes: list[str]
    candidates: list[Candidate] = field(default_factory=list)
    trained: list[Trained] = field(default_factory=list)
    """Members that need no training."""
    data_settings: dict[str, Any] = field(default_factory=dict)
    """For a blend, how the run that it follows read and split the data."""
    threads: int = 1
    fits_at_once: int = 1


def prepare(kind: Kind, settings: Settings) -> Plan:
    candidates = candidates_for(settings, use_preset=kind != "train")
    if settings.train is None:
        raise InputError("Give the ratings with --train, or as train in a competition.toml.")
    if settings.out and settings.test is None and settings.sample_submission is None:
        raise InputError("--out needs pairs to predict: give --test or --sample-submission.")
    if settings.scheduler and not find_spec("prefect_dask"):
        raise InputError("--scheduler needs Dask: pip install 'svdstack[dask]'.")
    sources = [getattr(settings, name) for name in SOURCES]
    sources = [shortest(source) if isinstance(source, Path) else source for source in sources]
    competition = load_competition(*sources, options=settings.read, test_pairs=settings.test_pairs)
    notes = list(competition.notes)

    wants_folds = kind != "train" or settings.folds or settings.fold_file is not None
    problem = Problem(competition, _split(competition, settings) if wants_folds else None)
    if problem.folds:
        notes.append(problem.folds.reason)
    candidates = applicable(candidates, competition.dataset(), notes.append)
    threads = usable_threads(settings.threads or -1)
    plan = Plan(problem, problem, notes, candidates, threads=threads)

    if len(problem) >= PROBE_FROM:
        how = "one fit at a time takes every thread"
        if settings.n_trials and any(candidate.space for candidate in candidates):
            plan.tuning_problem = problem.sample_of_users(TUNING_SAMPLE)
            share = len(plan.tuning_problem) / len(problem)
            how += f", and tuning uses {share:.0%} of the users"
        held = "one probe set is held out, " if problem.n_folds == 1 else ""
        notes.append(f"With {len(problem):,} ratings, {held}{how}.")
    if not settings.scheduler:
        room = _fits_in_memory(problem, candidates, tuned=settings.n_trials > 0)
        plan.fits_at_once = 1 if len(problem) >= PROBE_FROM else min(threads, room)
    return plan


def _split(competition: Competition, settings: Settings) -> Folds:
    if settings.fold_file is not None:
        return read_folds(settings.fold_file, competition)
    probe = len(competition.ratings) >= PROBE_FROM and settings.folds is None
    n_folds = settings.folds or PRESETS[settings.preset].folds
    return competition.make_folds(settings.split, n_folds, settings.fold_seed, probe=probe)


def _fits_in_memory(problem: Problem, candidates: list[Candidate], tuned: bool) -> int:
    """How many of the hungriest fit can run at once. Refuses if not even one can."""
    data = problem.competition
    shape = len(problem), data.n_users, data.n_items
    needs = {
        c.name: (largest(c) if tuned else c.estimator).memory(*shape)
        for c in candidates
        if is_ours(c.estimator)
    }
    name = max(needs, key=needs.__getitem__, default=candidates[0].name)
    one_fit = needs.get(name, _BYTES_PER_LAID_OUT_RATING * len(problem))
    shared = 0
    if problem.folds:
        laid_out = min(len(problem) * problem.n_folds, RATINGS_KEPT)
        shared = _BYTES_PER_LAID_OUT_RATING * laid_out + _BYTES_PER_STACKED_ROW * len(problem.parts)
    free = psutil.virtual_memory().available
    if shared + one_fit > free:
        raise InputError(
            f"Training {name} on these ratings needs about {(shared + one_fit) / 1e9:.1f} GB more "
            f"memory, and {free / 1e9:.1f} GB is free. Use fewer factors or another model."
        )
    return int((free - shared) // one_fit)
