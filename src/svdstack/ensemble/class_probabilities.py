"""The chance of each level, which a median or a mode needs and an expected rating does not give.

It is a multinomial regression on the blend's estimate, and on how the row's user and item have
used the scale: of two users with a mean of 3, one gives 3s and the other 1s and 5s.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from svdstack.arrays import Doubles, Floats
from svdstack.data.stored import Sizes, ascending, require, shaped, stored, within
from svdstack.metrics.evaluator import MAX_LEVELS

_MAX_ROWS = 150_000
_KNOTS = (0.02, 0.15, 0.5, 0.85, 0.98)
_PRIOR_COUNT = 4
_NEVER = -30.0  # the log odds of a level that no row had


@stored("Chances")
@dataclass(frozen=True, eq=False)
class ClassProbabilities:
    levels: Floats
    knots: Doubles
    """Where the effect of the estimate may bend."""
    rates: Doubles
    """Each level's share of all the ratings."""
    weights: Doubles
    """(terms, levels)"""

    def __call__(self, estimates: Floats, histograms: Floats) -> Floats:
        """Each row's level probabilities. With einsum, unlike BLAS, batching changes no bit."""
        logits = np.einsum("nt,tl->nl", self.terms(estimates, histograms), self.weights)
        return np.asarray(softmax(logits, axis=1), np.float32)

    def terms(self, estimates: Floats, histograms: Floats) -> Doubles:
        unit = (self.knots[-1] - self.knots[0]) / 4 or 1.0
        bends = (estimates[:, None] - self.knots).clip(min=0) / unit
        centred = (estimates[:, None] - self.knots[len(self.knots) // 2]) / unit
        sizes = histograms.sum(axis=2, keepdims=True)
        shares = (histograms + _PRIOR_COUNT * self.rates) / (sizes + _PRIOR_COUNT)
        surprises = np.log(shares / self.rates).reshape(len(estimates), histograms[:1].size)
        return np.hstack([np.ones_like(centred), centred, bends, surprises])

    def check(self, sizes: Sizes) -> None:
        require(len(self.levels) <= MAX_LEVELS, "there are too many levels")
        ascending("the knots", self.knots)
        shaped("the levels' rates", (len(self.levels),), self.levels, self.rates)
        within("the levels' rates", 1e-12, 1, self.rates)
        shaped("the chances' weights", (len(self.weights), len(self.levels)), self.weights)
        within("the chances' weights", -1e6, 1e6, self.weights)


def are_learnable(n_levels: int, n_rows: int) -> bool:
    """Whether the levels and rows are in range. With two levels the estimate is the chance."""
    return 2 < n_levels <= 21 and 400 * n_levels <= n_rows <= 10_000_000


def fit_class_probabilities(
    levels: Floats, estimates: Floats, histograms: Floats, truth: Floats, parts: NDArray[np.integer]
) -> tuple[ClassProbabilities, Floats]:
    """The model, and each row's chances from one that was fitted without its part."""
    codes = np.searchsorted(levels, truth)

    def fit(rows: NDArray[np.intp]) -> ClassProbabilities:
        rows = rows[:: 1 + len(rows) // _MAX_ROWS]
        counts = 1 + np.bincount(codes[rows], minlength=len(levels))
        knots = np.quantile(estimates[rows].astype(np.float64), _KNOTS)
        blank = ClassProbabilities(levels, knots, counts / counts.sum(), np.empty(0))
        terms = blank.terms(estimates[rows], histograms[rows])
        return replace(blank, weights=_regress(terms, codes[rows], len(levels)))

    out = np.empty((len(truth), len(levels)), np.float32)
    for part in np.unique(parts):
        rows = parts == part
        out[rows] = fit(np.flatnonzero(~rows))(estimates[rows], histograms[rows])
    return fit(np.arange(len(truth))), out


def _regress(terms: Doubles, codes: NDArray[np.intp], n_levels: int) -> Doubles:
    weights, seen = np.zeros((terms.shape[1], n_levels)), np.unique(codes)
    weights[0, np.setdiff1d(np.arange(n_levels), seen)] = _NEVER
    if len(seen) < 2:
        return weights
    # The terms are much alike. Whitened, they take a tenth of the solver's steps.
    values, vectors = np.linalg.eigh(terms.T @ terms / len(terms))
    whiten = vectors / np.sqrt(values + 0.01)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fit = LogisticRegression(C=0.1, fit_intercept=False).fit(terms @ whiten, codes)
    weights[:, seen[-len(fit.coef_) :]] = whiten @ fit.coef_.T  # Two levels get one row.
    return weights
