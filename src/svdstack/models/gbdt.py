"""Gradient-boosted trees: a model of ratings, and the re-ranker of candidates."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import threadpool_limits

from svdstack.arrays import Doubles, Floats, Mask
from svdstack.data.columns import PART, TIME
from svdstack.data.interactions import Dataset, Pairs, Ratings, summarise
from svdstack.data.stored import Sizes, require, shaped, stored
from svdstack.ensemble.members import Role, Scorer
from svdstack.features.tabular import Tabulator
from svdstack.kernels.threads import Threads
from svdstack.models.estimator import RatingEstimator, Trainer
from svdstack.models.parameters import Count, NonNegative, with_settings
from svdstack.models.trees import Trees, export, grow, round_to_quantiles
from svdstack.splitting.folds import TRAIN_ONLY

Fraction = Annotated[float, Field(gt=0, le=1)]
MAX_ROWS = 1_000_000
MIN_RATINGS = 20
_TREES_PER_EPOCH, _PATIENCE, _SMALLEST_LEAF = 100, 20, 5
_RIDGE_PENALTY, _BLEND_PENALTY = 30.0, 10.0
_SELECT_FROM, _SELECT_ON = 20_000, 150_000  # rows: the fewest to select features for, and the most
_CELLS_PER_FIT = 20_000_000  # rows × features × epochs: a few seconds of growing trees
_VALIDATE_EVERY = 7  # The re-ranker validates on one user in so many.


@with_settings
class BoostedTrees(RatingEstimator):
    """Gradient-boosted trees on target encodings, times, context and side tables.

        r̂_ui = b_ui + Σ f_t(x_ui)

    The f_t are scikit-learn's histogram trees, and x_ui is the row's features. b_ui is the mean
    rating, or in a run a ridge blend of the other members' predictions. The objective is the
    squared error. In a run on interactions the trees re-rank candidates, and it is the log loss.

    Source: Friedman, 2001, "Greedy function approximation: a gradient boosting machine".

    Settings:
        n_epochs: Each adds a hundred trees, until the loss on held-out rows stops falling.
        learning_rate: The factor on each tree's values.
        n_leaves: The most leaves in a tree.
        min_leaf: The fewest rows in a leaf. On small data it is about a hundredth of the rows,
            if that is less.
        reg: The L2 penalty on the leaves' values.
        feature_share: The share of the features that each split may choose from.
        n_features: From 20,000 rows on, use only so many features: those that gain most in a
            few trees on a sample. None uses all.
    """

    n_epochs: Count = 8
    learning_rate: Fraction = 0.05
    n_leaves: Annotated[int, Field(ge=2, le=4096)] = 16
    min_leaf: Count = 200
    reg: NonNegative = 50.0
    feature_share: Fraction = 0.25
    n_features: Count | None = None

    version: ClassVar[int] = 3
    reads_context: ClassVar[bool] = True
    reads_side_features: ClassVar[bool] = True
    role: ClassVar[Role] = Role.RERANKER
    purpose = "Trees over context, times, side tables and the other members' predictions."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        if data.negative_rate:
            return LogLossTrainer(self, data, rng, negative_sampling_rate=data.negative_rate)
        return SquaredErrorTrainer(self, data, rng)

    def why_not(self, data: Dataset) -> str | None:
        return f"it needs {MIN_RATINGS} ratings" if len(data.ratings) < MIN_RATINGS else None

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        return 3_000 * min(n_ratings, MAX_ROWS) + 150 * n_ratings


class SquaredErrorTrainer:
    """The objective for ratings: the trees fit the residuals of a ridge blend of the members."""

    def __init__(self, settings: BoostedTrees, data: Dataset, rng: np.random.Generator) -> None:
        from sklearn.ensemble import HistGradientBoostingRegressor  # slow to import

        tabulator, summary = Tabulator.of(data), data.derived(summarise)
        pairs = data.ratings.pairs.with_columns({PART: tabulator.known.pairs.context[PART]})
        usable = np.flatnonzero(tabulator.parts != TRAIN_ONLY)
        rows = _sample(replace(data.ratings, pairs=pairs), usable)
        self.inputs, table, baseline_scores = _tabulate(tabulator, rows, _ridge_baseline)
        self.residuals, self.scale = rows.values - baseline_scores, summary.scale
        self.used = _strongest_features(settings.n_features, table, self.residuals)
        self.table = _columns(table, self.used)
        # scikit-learn bins the table anew for every fit, so a small one grows several epochs ahead.
        self.trees_per_fit = _TREES_PER_EPOCH * max(1, _CELLS_PER_FIT // self.table.size)
        self.most_trees = _TREES_PER_EPOCH * settings.n_epochs
        self.n_trees, self.stopped_early = 0, False
        self.booster = HistGradientBoostingRegressor(
            **_settings_for_sklearn(settings, len(rows), rng),
            early_stopping=True,
            n_iter_no_change=_PATIENCE,
            tol=1e-5 * summary.spread**2,
        )

    def advance(self, threads: Threads) -> None:
        if self.n_trees == getattr(self.booster, "n_iter_", 0) and not self.stopped_early:
            ahead = max(_TREES_PER_EPOCH, min(self.trees_per_fit, self.most_trees - self.n_trees))
            grow(self.booster, self.n_trees + ahead, self.table, self.residuals)
            self.stopped_early = self.booster.n_iter_ < self.n_trees + ahead
        self.n_trees = min(self.n_trees + _TREES_PER_EPOCH, self.booster.n_iter_)

    def snapshot(self) -> FittedBooster:
        tabulator, baseline, names = self.inputs
        best = int(self.booster.validation_score_[: self.n_trees + 1].argmax())
        trees = export(self.booster, best, self.used)
        return FittedBooster(self.scale, tabulator, baseline, trees, names)


class LogLossTrainer:
    """The objective of the re-ranker: the probability that a candidate is a positive.

    Trees need many positives to beat a logistic regression on the members, so the two are blended
    on validation rows. Those are whole users, since a user's candidates recur in every fold.
    """

    def __init__(
        self,
        settings: BoostedTrees,
        data: Dataset,
        rng: np.random.Generator,
        negative_sampling_rate: float,
    ) -> None:
        from sklearn.ensemble import HistGradientBoostingClassifier

        # Other candidates' labels say nothing about a candidate, so they are not target-encoded.
        tabulator = Tabulator.of(data, target_encoding=False)
        rows = _sample(data.ratings, np.arange(len(data.ratings)))
        self.inputs, table, baseline_scores = _tabulate(tabulator, rows, _logistic_baseline)
        labels = rows.values
        held = np.unique(rows.pairs.users, return_inverse=True)[1] % _VALIDATE_EVERY == 0
        if not 0 < labels[held].sum() < labels.sum() / 2:
            held = np.argsort(np.argsort(labels, kind="stable")) % _VALIDATE_EVERY == 0
        training = table[~held]
        residuals = (labels - expit(baseline_scores))[~held]
        self.used = _strongest_features(settings.n_features, training, residuals)
        self.training = _as_classes(_columns(training, self.used), labels[~held])
        if self.training[2] is not None:
            round_to_quantiles(self.training[0])
        self.validation = table[held], baseline_scores[held], labels[held]
        self.negative_sampling_rate, self.n_trees, self.done = negative_sampling_rate, 0, False
        self.booster = HistGradientBoostingClassifier(
            **_settings_for_sklearn(settings, len(rows), rng), early_stopping=False
        )

    def advance(self, threads: Threads) -> None:
        if not self.done:
            grown = getattr(self.booster, "n_iter_", 0)
            grow(self.booster, grown + _TREES_PER_EPOCH, *self.training)
            table, _, labels = self.validation
            with threadpool_limits(1, user_api="openmp"):
                stages = self.booster.staged_decision_function(table[:, self.used])
                losses = [_log_loss(log_odds, labels) for log_odds in stages]
            self.n_trees = 1 + int(np.argmin(losses))
            self.done = self.n_trees + _PATIENCE < len(losses)

    def snapshot(self) -> FittedBooster:
        tabulator, baseline, names = self.inputs
        trees = export(self.booster, self.n_trees, self.used)
        table, baseline_scores, labels = self.validation
        terms = np.column_stack([np.ones(len(labels)), baseline_scores, trees.total(table)])
        even = np.array([0, 0.5, 0.5])

        def loss_and_gradient(weights: Doubles) -> tuple[float, Doubles]:
            log_odds, penalty = terms @ weights, _BLEND_PENALTY * (weights - even) * (even > 0)
            loss = _log_loss(log_odds, labels) + penalty @ (weights - even) / 2
            return float(loss), terms.T @ (expit(log_odds) - labels) + penalty

        best = minimize(loss_and_gradient, even, jac=True, method="L-BFGS-B")
        constant, *weights = map(float, best.x)
        # Sampling the negatives raised every log odds by the same amount, which is taken back.
        blend = LogOddsBlend(constant + math.log(self.negative_sampling_rate), *weights)
        return FittedBooster((0.0, 1.0), tabulator, baseline, trees, names, blend)


class _TreeInputs(NamedTuple):
    """The parts of the fitted model that are known before any tree is grown."""

    tabulator: Tabulator
    baseline: LinearBaseline
    names: tuple[str, ...]


def _sample(ratings: Ratings, rows: NDArray[np.intp]) -> Ratings:
    """These rows, or MAX_ROWS of them at random."""
    if len(rows) > MAX_ROWS:
        rows = np.sort(np.random.default_rng(0).choice(rows, MAX_ROWS, replace=False))
    return ratings.take(rows) if len(rows) < len(ratings) else ratings


def _tabulate(
    tabulator: Tabulator, rows: Ratings, fit_baseline: Callable[[Floats, Floats], LinearBaseline]
) -> tuple[_TreeInputs, Floats, Floats]:
    """Fit the baseline, and return it with the rows' table of features and its scores of them."""
    baseline = fit_baseline(rows.pairs.estimates(), rows.values)
    scores = baseline(rows.pairs)
    names, table = tabulator.tabulate(rows.pairs, scores)
    return _TreeInputs(tabulator, baseline, tuple(names)), table, scores


def _strongest_features(n_features: int | None, table: Floats, residuals: Floats) -> Mask:
    """Marks the `n_features` columns whose splits best explain the baseline's residuals."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    everything = np.ones(table.shape[1], bool)
    if n_features is None or n_features >= len(everything) or len(table) < _SELECT_FROM:
        return everything
    rows = np.random.default_rng(0).random(len(table)) < min(1 / 3, _SELECT_ON / len(table))
    booster = HistGradientBoostingRegressor(
        learning_rate=0.2,
        max_leaf_nodes=16,
        min_samples_leaf=100,
        max_bins=31,
        early_stopping=False,
    )
    grow(booster, 20, _columns(table[rows], everything), residuals[rows])
    gains = export(booster, booster.n_iter_).gains
    return np.asarray(np.argsort(np.argsort(-gains, kind="stable")) < n_features)


def _columns(table: Floats, used: Mask) -> Floats:
    """These columns, zeroed if too few values fill a leaf: scikit-learn cannot bin an empty one."""
    table = table if used.all() else table[:, used]
    table[:, np.isfinite(table).sum(axis=0) < _SMALLEST_LEAF] = 0
    return table


def _ridge_baseline(members: Floats, truth: Floats) -> LinearBaseline:
    """A ridge on the members' predictions that, like the stacker, shrinks to equal weights."""
    if not (count := members.shape[1]):
        return LinearBaseline(float(truth.mean()), np.empty(0))
    ridge = Ridge(alpha=_RIDGE_PENALTY * (float(truth.var()) or 1))
    ridge.fit(members.astype(np.float64), truth - members.mean(axis=1, dtype=np.float64))
    return LinearBaseline(float(ridge.intercept_), ridge.coef_ + 1 / count)


def _logistic_baseline(members: Floats, truth: Floats) -> LinearBaseline:
    sample = slice(None, None, 1 + len(truth) // 200_000)
    fit = LogisticRegression(solver="newton-cholesky")
    table, classes, weights = _as_classes(members[sample], truth[sample])
    fit.fit(table.astype(np.float64), classes, weights)
    return LinearBaseline(float(fit.intercept_[0]), fit.coef_[0])


def _as_classes(table: Floats, labels: Floats) -> tuple[Floats, Floats, Floats | None]:
    """Rows, their classes and any weights. A graded label is part positive and part negative."""
    if not len(graded := np.flatnonzero(labels % 1)):
        return table, labels, None
    weights = np.append(np.where(labels > 0, labels, np.float32(1)), 1 - labels[graded])
    return np.vstack([table, table[graded]]), np.pad(np.ceil(labels), (0, len(graded))), weights


def _settings_for_sklearn(
    settings: BoostedTrees, n_rows: int, rng: np.random.Generator
) -> dict[str, object]:
    return {
        "learning_rate": settings.learning_rate,
        "max_leaf_nodes": settings.n_leaves,
        "min_samples_leaf": min(settings.min_leaf, _SMALLEST_LEAF + n_rows // 100),
        "l2_regularization": settings.reg,
        "max_features": float(settings.feature_share),
        "warm_start": True,
        "random_state": int(rng.integers(2**31)),
    }


def _log_loss(log_odds: Doubles, truth: Floats) -> float:
    return float(np.sum(np.logaddexp(0, log_odds) - truth * log_odds))


@stored("Forest")
@dataclass(frozen=True, eq=False)
class FittedBooster(Scorer):
    tabulator: Tabulator
    start: LinearBaseline
    trees: Trees
    names: tuple[str, ...]
    """The names of the features."""
    mix: LogOddsBlend | None = None
    """A re-ranker's log-odds blend. A rating is the plain sum of the baseline and the trees."""
    newcomers: Ratings | None = None
    """All the ratings of the users who were folded in. Only those users' features use them."""

    def estimate(self, pairs: Pairs) -> Floats:
        out = self.start(pairs)
        is_new = np.isin(pairs.users, self.newcomers.pairs.users if self.newcomers else [])
        for folded_in in np.unique(is_new):
            rows, tabulator = (
                is_new == folded_in,
                self._with_newcomers if folded_in else self.tabulator,
            )
            _, table = tabulator.tabulate(pairs.take(rows), out[rows])
            out[rows] = (self.mix or np.add)(out[rows], self.trees.total(table))
        return out

    def transposed(self) -> Self:
        return replace(self, tabulator=self.tabulator.transposed())

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        if not self.tabulator.crosses:
            return self
        new = replace(new, pairs=new.pairs.with_columns_of(self.tabulator.known.pairs))
        return replace(self, newcomers=_replacing(self.newcomers, new) if self.newcomers else new)

    @cached_property
    def _with_newcomers(self) -> Tabulator:
        assert self.newcomers
        return replace(self.tabulator, known=_replacing(self.tabulator.known, self.newcomers))

    @property
    def reads_context(self) -> bool:
        return True

    @property
    def columns_read(self) -> frozenset[str]:
        """A category is a feature only through its crosses."""
        known, kinds = self.tabulator.known.pairs, self.tabulator.kinds
        names = [
            name for name, kind in kinds.items() if kind != "category" or name in known.context
        ]
        return frozenset(names if known.times is None else [TIME, *names])

    def importances(self) -> dict[str, float]:
        gains = Counter[str]()
        for name, gain in zip(self.names, self.trees.gains, strict=True):
            gains[name] += gain
        return {name: float(gain / gains.total()) for name, gain in gains.most_common() if gain}

    def check(self, sizes: Sizes) -> None:
        shaped("the trees' features", (len(self.names),), self.trees.gains)
        if new := self.newcomers:
            columns = self.tabulator.known.pairs.context.keys()
            require(new.pairs.context.keys() == columns, "the trees lack a column")


@stored("Start")
@dataclass(frozen=True, eq=False)
class LinearBaseline:
    """What the trees correct: a linear blend of the other members, or a constant without any."""

    intercept: float
    weights: Doubles

    def __call__(self, pairs: Pairs) -> Floats:
        blended = np.einsum("nm,m->n", pairs.estimates(), self.weights)
        return np.asarray(self.intercept + blended, np.float32)


@stored("Mix")
@dataclass(frozen=True)
class LogOddsBlend:
    """A probability from a weighted sum of the baseline's log odds and the trees'."""

    constant: float
    of_start: float
    of_trees: float

    def __call__(self, baseline: Floats, trees: Floats) -> Floats:
        return np.asarray(expit(self.constant + self.of_start * baseline + self.of_trees * trees))


def _replacing(old: Ratings, new: Ratings) -> Ratings:
    """`old`, with all the ratings of the users in `new` replaced by `new`."""
    return Ratings.joined(old.take(~np.isin(old.pairs.users, new.pairs.users)), new)
