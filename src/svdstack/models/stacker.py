"""Blending members with ridge regression on their out-of-fold predictions.

The ridge corrects the members' average, from how each one departs from it. So the penalty pulls
towards equal weights, not towards zero, and near-identical members cannot get huge opposite ones.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from sklearn.linear_model import Ridge

from svdstack.features.meta import COLD_COLUMNS
from svdstack.features.ratings import Floats, rmse
from svdstack.features.tags import stored
from svdstack.models.trained.fitted import Scale

VERSION = 1
"""Raised whenever the same predictions, or their meta-features, would give another stacker."""

Doubles = NDArray[np.float64]
_Penalties = tuple[float, float]
"""On the constant weights, and on how they vary."""
_PENALTIES = (3.0, 10.0, 30.0, 100.0, 300.0, 1e3, 3e3, 1e4)
_BLOCK, _N_PARTS = 2**14, 5


@stored("Stacker")
@dataclass(frozen=True, eq=False)
class Stacker:
    """average + Σ coefficient × context × signal, in standard deviations of the ratings.

    The signals are 1, the average and each member's departure from it. The contexts are 1 and,
    in a feature-weighted stacker, each meta-feature and the average.
    """

    scale: Scale
    mean: float
    spread: float
    meta_centre: Floats
    meta_unit: Floats
    coefficients: Doubles
    """(contexts, signals). A plain stacker has zeros in all but the first row and the cold rows."""

    def predict(self, predictions: Floats, meta: Floats) -> Floats:
        return self.estimate(predictions, meta).clip(*self.scale)

    def estimate(self, predictions: Floats, meta: Floats) -> Floats:
        """Before clipping. einsum, unlike BLAS, gives a row the same bits in any company."""
        out = np.empty(len(predictions), np.float32)
        for rows in _blocks(len(out)):
            contexts, signals = self._terms(predictions[rows], meta[rows])
            weights = np.einsum("nc,cs->ns", contexts, self.coefficients)
            out[rows] = self.mean + self.spread * (signals[:, 1] + (weights * signals).sum(axis=1))
        return out

    def _terms(self, predictions: Floats, meta: Floats) -> tuple[Doubles, Doubles]:
        members = (np.ascontiguousarray(predictions, np.float64) - self.mean) / self.spread
        average, ones = members.mean(axis=1, keepdims=True), np.ones((len(members), 1))
        # Bounded, so that a user far outside the validation rows' range gets no wild weights.
        contexts = ((meta - self.meta_centre) / self.meta_unit).clip(-4, 4)
        return np.hstack([ones, contexts, average.clip(-4, 4)]), np.hstack(
            [ones, average, members - average]
        )


@stored("Stacking")
@dataclass(frozen=True, eq=False)
class Stacking:
    """A stacker, and its scores on rows that it did not learn from."""

    stacker: Stacker
    weights: Doubles
    """Each member's weight for a typical pair."""
    cv_predictions: Floats
    cv_rmse: float
    plain_rmse: float
    weighted_rmse: float


def fit_stacker(
    predictions: Floats, meta: Floats, truth: Floats, parts: NDArray[np.integer], scale: Scale
) -> Stacking:
    """Fit a plain and a feature-weighted ridge, and keep the one that cross-validates better."""
    names, parts = np.unique(parts, return_inverse=True)
    if len(names) < 2:
        parts = np.random.default_rng(0).permutation(len(truth)) % _N_PARTS
    rows_of = [np.flatnonzero(parts == part) for part in np.unique(parts)]
    unit = np.where(meta.std(axis=0) > 0, meta.std(axis=0), 1)
    unit[list(COLD_COLUMNS)] = 1
    shape = (meta.shape[1] + 2, predictions.shape[1] + 2)
    mean, spread = float(truth.mean()), float(truth.std()) or 1.0
    blank = Stacker(scale, mean, spread, meta.mean(axis=0), unit, np.zeros(shape))
    grams = [_gram(blank, predictions[rows], meta[rows], truth[rows]) for rows in rows_of]

    def fit(contexts: list[int], choices: list[_Penalties]) -> tuple[_Penalties, Stacker, Floats]:
        """The best of these penalties, the stacker that they give, and its CV predictions."""
        problems = [_Problem(sum(grams, -gram), shape, contexts) for gram in grams]
        fits = {pair: [problem.solve(*pair) for problem in problems] for pair in choices}
        best = min(fits, key=lambda pair: sum(map(_squared_error, fits[pair], grams)))
        out = np.empty(len(truth), np.float32)
        for rows, coefficients in zip(rows_of, fits[best], strict=True):
            without_them = replace(blank, coefficients=coefficients)
            out[rows] = without_them.predict(predictions[rows], meta[rows])
        coefficients = _Problem(np.sum(grams, axis=0), shape, contexts).solve(*best)
        return best, replace(blank, coefficients=coefficients), out

    plain = fit([0, *(1 + n for n in COLD_COLUMNS)], [(p, p) for p in _PENALTIES])
    weighted = fit(list(range(shape[0])), [(plain[0][0], 3 * p) for p in _PENALTIES])
    scores = rmse(plain[2], truth), rmse(weighted[2], truth)
    _, stacker, cv_predictions = weighted if scores[1] < scores[0] else plain
    _, on_average, *departures = stacker.coefficients[0]
    weights = np.array(departures) + (1 + on_average - sum(departures)) / len(departures)
    return Stacking(stacker, weights, cv_predictions, min(scores), *scores)


class _Problem:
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


def _gram(stacker: Stacker, predictions: Floats, meta: Floats, truth: Floats) -> Doubles:
    """[X y]ᵀ[X y], built in blocks so that the wide X never exists whole."""
    gram = np.zeros((stacker.coefficients.size + 1,) * 2)
    for rows in _blocks(len(truth)):
        contexts, signals = stacker._terms(predictions[rows], meta[rows])
        design = np.empty((len(gram), len(signals)))
        design[:-1] = (contexts.T.copy()[:, None] * signals.T.copy()).reshape(len(gram) - 1, -1)
        design[-1] = (truth[rows] - stacker.mean) / stacker.spread - signals[:, 1]
        gram += design @ design.T
    return gram


def _squared_error(coefficients: Doubles, gram: Doubles) -> float:
    weights = np.append(coefficients, -1)
    return float(weights @ gram @ weights)


def _blocks(size: int) -> list[slice]:
    return [slice(start, start + _BLOCK) for start in range(0, size, _BLOCK)]
