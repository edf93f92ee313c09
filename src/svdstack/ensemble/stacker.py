"""Blending members with ridge regression on their out-of-fold predictions.

The ridge corrects the members' average, from how each one departs from it. So the penalty pulls
towards equal weights, not towards zero, and near-identical members cannot get huge opposite ones.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import Ridge

from svdstack.arrays import Bounds, Doubles, Floats
from svdstack.data.stored import Sizes, require, shaped, stored
from svdstack.features.rating_statistics import COLD_COLUMNS, N_PROFILE_COLUMNS
from svdstack.metrics.metric import Metric, TrainingScale, from_scale, to_scale

VERSION = 3
"""Raised whenever the same predictions, or their meta-features, would give another stacker."""

_PENALTIES = (3.0, 10.0, 30.0, 100.0, 300.0, 1e3, 3e3, 1e4)
_BLOCK = 2**14
_ROWS_PER_COEFFICIENT = 10
_LEAST_UNIT, _MUTED = 0.02, 1e9
"""A meta-feature with less spread mostly tells the folds apart, so it is divided by `_MUTED`."""


class _Penalties(NamedTuple):
    constant: float
    """The ridge penalty on the weights that all rows share."""
    varying: float
    """The ridge penalty on how the weights vary with the meta-features."""


@stored("Stacker")
@dataclass(frozen=True, eq=False)
class RidgeStacker:
    """average + Σ coefficient × context × signal, in standard deviations of the ratings.

    The signals are 1, the average and each member's departure from it. The contexts are 1 and,
    in a feature-weighted stacker, each meta-feature and the average.
    """

    scale: Bounds
    mean: float
    spread: float
    meta_centre: Floats
    meta_unit: Floats
    coefficients: Doubles
    """(contexts, signals). A plain stacker has zeros in all but the first row and the cold rows."""
    trained_on: TrainingScale = "linear"
    shares: Doubles | None = None
    """The members' weights in the average, if they are not equal."""

    @staticmethod
    def of_one(member: int, n_members: int, scale: Bounds) -> RidgeStacker:
        """A stacker that passes this member's predictions on unchanged."""
        ones, shares = np.ones(2 * N_PROFILE_COLUMNS, np.float32), np.eye(n_members)[member]
        zeros = np.zeros((len(ones) + 2, n_members + 2))
        return RidgeStacker(scale, 0.0, 1.0, ones, ones, zeros, "linear", shares)

    @property
    def sole_member(self) -> int | None:
        """The member that it passes on as it is, if that is all that it does."""
        if self.shares is None or self.shares.max() < 1 or self.coefficients.any():
            return None
        return int(self.shares.argmax())

    def estimate(self, predictions: Floats, meta: Floats) -> Floats:
        """The blend before clipping. With einsum, unlike BLAS, batching changes no bit."""
        out = np.empty(len(predictions), np.float32)
        for rows in _blocks(len(out)):
            contexts, signals = self._terms(predictions[rows], meta[rows])
            weights = np.einsum("nc,cs->ns", contexts, self.coefficients)
            out[rows] = self.mean + self.spread * (signals[:, 1] + (weights * signals).sum(axis=1))
        return np.asarray(from_scale(out, self.trained_on))

    def standardised(self, ratings: Floats | Doubles) -> Doubles:
        return np.asarray((to_scale(ratings, self.trained_on) - self.mean) / self.spread)

    def _terms(self, predictions: Floats, meta: Floats) -> tuple[Doubles, Doubles]:
        members = self.standardised(np.ascontiguousarray(predictions, np.float64))
        average, ones = members.mean(axis=1, keepdims=True), np.ones((len(members), 1))
        if self.shares is not None:
            average = np.einsum("nm,m->n", members, self.shares)[:, None]
        # Bounded, so that a user far outside the validation rows' range gets no wild weights.
        contexts = ((meta - self.meta_centre) / self.meta_unit).clip(-4, 4)
        signals = np.hstack([ones, average, members - average])
        return np.hstack([ones, contexts, average.clip(-4, 4)]), signals

    def check(self, sizes: Sizes) -> None:
        n_meta = 2 * N_PROFILE_COLUMNS
        shaped("the meta-features' units", (n_meta,), self.meta_centre, self.meta_unit)
        shaped("the stacker's weights", (n_meta + 2, sizes.n_members + 2), self.coefficients)
        shaped("the members' shares", (sizes.n_members,), self.shares)
        require(self.spread > 0 and self.meta_unit.min() > 0, "the stacker has no units")


@stored("StackerFit")
@dataclass(frozen=True, eq=False)
class StackerFit:
    """A fitted stacker, and its out-of-fold estimates."""

    stacker: RidgeStacker
    weights: NDArray[np.float64]
    """Each member's weight for a typical pair."""
    cv_predictions: Floats
    scores: dict[str, float]
    """The score of each stacker that was tried, by name."""


class _Fit(NamedTuple):
    penalties: _Penalties
    stacker: RidgeStacker
    cv_predictions: Floats


def fit_stacker(
    predictions: Floats,
    meta: Floats,
    truth: Floats,
    parts: NDArray[np.integer],
    scale: Bounds,
    metric: Metric,
    score: Callable[[Floats], float],
    shares: Doubles | None = None,
) -> StackerFit:
    """Fit a plain and a feature-weighted ridge, and keep the one that cross-validates better.

    Each is tried only if there are rows enough for it. With too few for both, members are averaged.
    With `shares` the average is a weighted one, and is tried in any case. `score` gives the
    metric of estimates for all the rows.
    """
    rows_of = [np.flatnonzero(parts == part) for part in np.unique(parts)]
    unit = np.where(meta.std(axis=0) < _LEAST_UNIT, _MUTED, meta.std(axis=0))
    unit[list(COLD_COLUMNS)] = 1
    shape = (meta.shape[1] + 2, predictions.shape[1] + 2)
    scaled = to_scale(truth, trained_on := metric.scale)
    mean, spread = float(scaled.mean()), float(scaled.std()) or 1.0
    blank = RidgeStacker(
        scale, mean, spread, meta.mean(axis=0), unit, np.zeros(shape), trained_on, shares
    )
    grams = [_gram(blank, predictions[rows], meta[rows], truth[rows]) for rows in rows_of]

    def fit(contexts: list[int], choices: list[_Penalties]) -> _Fit:
        """Fit the ridge with the best of these penalties."""
        regressions = [_Regression(sum(grams, -gram), shape, contexts) for gram in grams]
        fits = {pair: [one.solve(*pair) for one in regressions] for pair in choices}
        best = min(fits, key=lambda pair: sum(map(_squared_error, fits[pair], grams)))
        out = np.empty(len(truth), np.float32)
        for rows, coefficients in zip(rows_of, fits[best], strict=True):
            without_them = replace(blank, coefficients=coefficients)
            out[rows] = without_them.estimate(predictions[rows], meta[rows]).clip(*scale)
        coefficients = _Regression(np.sum(grams, axis=0), shape, contexts).solve(*best)
        return _Fit(best, replace(blank, coefficients=coefficients), out)

    fits, room = {}, len(truth) / (_ROWS_PER_COEFFICIENT * shape[1])
    plain_contexts = [0, *(1 + n for n in COLD_COLUMNS)]
    if room < len(plain_contexts) or shares is not None:
        averages = blank.estimate(predictions, meta).clip(*scale)
        fits["average"] = _Fit(_Penalties(np.inf, np.inf), blank, averages)
    if room >= len(plain_contexts):
        fits["plain_ridge"] = fit(plain_contexts, [_Penalties(p, p) for p in _PENALTIES])
    if room >= shape[0]:
        constant = fits["plain_ridge"].penalties.constant
        choices = [_Penalties(constant, 3 * p) for p in _PENALTIES]
        fits["weighted_ridge"] = fit(list(range(shape[0])), choices)
    scores = {name: score(one.cv_predictions) for name, one in fits.items()}
    best = fits[min(scores, key=lambda name: metric.info.loss(scores[name]))]
    _, on_average, *departures = best.stacker.coefficients[0]
    rest = 1 + on_average - sum(departures)
    weights = np.array(departures) + (rest / len(departures) if shares is None else rest * shares)
    return StackerFit(best.stacker, weights, best.cv_predictions, scores)


class _Regression:
    """A regression on some contexts, squeezed into a square matrix with the same solution."""

    def __init__(self, gram: Doubles, shape: tuple[int, int], contexts: list[int]) -> None:
        self.shape, self.contexts = shape, contexts
        columns = np.append(np.arange(len(gram) - 1).reshape(shape)[contexts], len(gram) - 1)
        values, vectors = np.linalg.eigh(gram[np.ix_(columns, columns)])
        self.rows = (vectors * np.sqrt(values.clip(min=0))).T

    def solve(self, penalty: float, context_penalty: float) -> Doubles:
        penalties = np.full((len(self.contexts), self.shape[1]), context_penalty)
        penalties[0] = penalty
        stretch = penalties.ravel() ** -0.5
        ridge = Ridge(alpha=1, fit_intercept=False).fit(
            self.rows[:, :-1] * stretch, self.rows[:, -1]
        )
        coefficients = np.zeros(self.shape)
        coefficients[self.contexts] = (ridge.coef_ * stretch).reshape(penalties.shape)
        return coefficients


def _gram(stacker: RidgeStacker, predictions: Floats, meta: Floats, truth: Floats) -> Doubles:
    """[X y]ᵀ[X y], built in blocks so that the wide X never exists whole."""
    gram = np.zeros((stacker.coefficients.size + 1,) * 2)
    for rows in _blocks(len(truth)):
        contexts, signals = stacker._terms(predictions[rows], meta[rows])
        design = np.empty((len(gram), len(signals)))
        design[:-1] = (contexts.T.copy()[:, None] * signals.T.copy()).reshape(len(gram) - 1, -1)
        design[-1] = stacker.standardised(truth[rows]) - signals[:, 1]
        gram += design @ design.T
    return gram


def _squared_error(coefficients: Doubles, gram: Doubles) -> float:
    weights = np.append(coefficients, -1)
    return float(weights @ gram @ weights)


def _blocks(size: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, size, _BLOCK)]
