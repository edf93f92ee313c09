"""The blend of some members on a holdout: a run's own, and those that it is compared with."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from svdstack.arrays import UNBOUNDED, Doubles, Floats
from svdstack.data.candidates import Top
from svdstack.data.digests import digest_of
from svdstack.ensemble import stacker
from svdstack.ensemble.members import Prediction
from svdstack.ensemble.stacker import RidgeStacker, StackerFit
from svdstack.features.rating_statistics import meta_features
from svdstack.fingerprints import digest
from svdstack.jobs.cache import Cache
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.stage import KEY_VERSION


@dataclass(frozen=True, eq=False)
class Blend:
    stacker: RidgeStacker
    weights: Doubles
    out_of_fold: Prediction
    is_average: bool = False
    """Whether there were too few rows to weigh the members."""


def blend_of(
    members: Mapping[str, Prediction],
    rerankers: Collection[str],
    holdout: Holdout,
    cache: Cache | None = None,
) -> Blend:
    """The ridge on these out-of-fold predictions, or the best retriever if that is no worse."""
    predictions, rows = list(members.values()), holdout.rows
    alone, its_score = _best_retriever(predictions, holdout)
    if alone and not len(rows):  # No retriever proposes anything for users so new.
        return alone
    columns = [holdout.column(prediction) for prediction in predictions]
    shares = _starting_shares([name in rerankers for name in members], columns, holdout)

    def fit() -> StackerFit:
        return stacker.fit_stacker(
            np.column_stack(columns),
            rows.gather(holdout.by_fold(meta_features)),
            rows.truth.values,
            holdout.stacking_parts,
            holdout.bounds,
            holdout.metric,
            holdout.score,
            shares,
        )

    if cache:
        key = key_on(holdout, "stacker", stacker.VERSION, shares, *columns)
        fitted = cache.remembered(key, fit)
    else:
        fitted = fit()
    if alone:
        sole = fitted.stacker.sole_member
        is_a_retriever = sole is not None and isinstance(predictions[sole], Top)
        if is_a_retriever or its_score >= max(fitted.scores.values()):
            return alone
    is_average = fitted.scores.keys() == {"average"} and len(members) > 1
    return Blend(fitted.stacker, fitted.weights, fitted.cv_predictions, is_average)


def _best_retriever(members: list[Prediction], holdout: Holdout) -> tuple[Blend | None, float]:
    """The best of the members that give lists of their own, which the stacker has to beat.

    Its lists end in popular items, where the stacker's would go on with candidates that tie.
    """
    scores = {
        n: holdout.answers.score(holdout.submitted(member))
        for n, member in enumerate(members)
        if isinstance(member, Top)
    }
    if not scores:
        return None, np.nan
    best = max(scores, key=scores.__getitem__)
    passing = RidgeStacker.of_one(best, len(members), UNBOUNDED)
    return Blend(passing, np.eye(len(members))[best], members[best]), scores[best]


def _starting_shares(
    are_rerankers: list[bool], columns: list[Floats], holdout: Holdout
) -> Doubles | None:
    """The weights that the ridge corrects, where they are not those of the plain average.

    A re-ranker already starts from a blend of the others. Retrievers' scores are on no common
    scale, and their average is often worse than the best of them.
    """
    if any(are_rerankers):
        return np.asarray(np.array(are_rerankers) / sum(are_rerankers))
    if holdout.scores_are_comparable:
        return None
    losses = [holdout.metric.info.loss(holdout.score(column)) for column in columns]
    return np.asarray(np.eye(len(columns))[np.argmin(losses)])


def key_on(holdout: Holdout, *parts: object) -> str:
    """The cache key of something that is fitted to the holdout's rows."""
    split = holdout.split
    data = [split.digests.get(name) for name in ("ratings", "folds", "positives")]
    times = split.competition.ratings.pairs.times
    return digest(
        KEY_VERSION, data, holdout.rows.digest, digest_of(times, *parts), *holdout.metric.key
    )
