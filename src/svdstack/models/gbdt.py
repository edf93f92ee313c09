"""Boosted trees over a row's features, and in a run over the other members' predictions too."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import threadpool_limits

from svdstack.arrays import Codes, Doubles, Floats
from svdstack.data.columns import PART, TIME
from svdstack.data.interactions import Dataset, Pairs, Ratings, summarise
from svdstack.data.stored import (
    Sizes,
    require,
    shaped,
    stored,
    within,
)
from svdstack.ensemble.members import Role, Scorer
from svdstack.features.tabular import Tabulator
from svdstack.kernels.threads import Threads
from svdstack.kernels.trees import sum_leaves
from svdstack.models.estimator import Estimator, Trainer
from svdstack.models.parameters import Count, NonNegative, with_settings
from svdstack.splitting.folds import TRAIN_ONLY


@stored("Trees")
@dataclass(frozen=True, eq=False)
class Trees:
    """The nodes of all trees in one list. `kernels/trees.py` says what the arrays hold."""

    roots: Codes
    features: Codes
    values: Doubles
    children: Codes
    gains: Doubles
    """For each feature, by how much its splits lowered the loss."""

    def total(self, table: Floats) -> Floats:
        if table.shape[1] != len(self.gains):
            raise ValueError("the trees were grown on other features")
        return sum_leaves(table, self.roots, self.features, self.values, self.children)

    def check(self, sizes: Sizes) -> None:
        size = len(self.features)
        shaped("the trees' nodes", (size,), self.features, self.values)
        shaped("the trees' branches", (size, 3), self.children)
        shaped("the trees' roots", (len(self.roots),), self.roots)
        within("the trees' features", -1, len(self.gains) - 1, self.features)
        splits = np.flatnonzero(self.features >= 0)
        within("the trees' branches", 0, size - 1, self.children[splits], self.roots)
        require((self.children[splits] > splits[:, None]).all(), "a tree has a loop")


@stored("Start")
@dataclass(frozen=True, eq=False)
class Start:
    """What the trees correct: a linear blend of other members, or with none a constant."""

    intercept: float
    weights: Doubles

    def __call__(self, pairs: Pairs) -> Floats:
        blended = np.einsum("nm,m->n", pairs.estimates(), self.weights)
        return np.asarray(self.intercept + blended, np.float32)


@stored("Mix")
@dataclass(frozen=True)
class Mix:
    """A chance, from the log odds that the start and the trees each give."""

    constant: float
    of_start: float
    of_trees: float

    def __call__(self, starts: Floats, trees: Floats) -> Floats:
        return np.asarray(expit(self.constant + self.of_start * starts + self.of_trees * trees))


@stored("Forest")
@dataclass(frozen=True, eq=False)
class Forest(Scorer):
    tabulator: Tabulator
    start: Start
    trees: Trees
    names: tuple[str, ...]
    """Of the features."""
    mix: Mix | None = None
    """For candidates. Ratings are the plain sum of the start and the trees."""
    newcomers: Ratings | None = None
    """All the ratings of the users who were folded in. They inform only those users' rows."""

    def estimate(self, pairs: Pairs) -> Floats:
        out = self.start(pairs)
        is_new = np.isin(pairs.users, self.newcomers.pairs.users if self.newcomers else [])
        for refreshed in np.unique(is_new):
            rows, tabulator = is_new == refreshed, self._refreshed if refreshed else self.tabulator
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
    def _refreshed(self) -> Tabulator:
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
            require(
                new.pairs.context.keys() == self.tabulator.known.pairs.context.keys(),
                "the trees lack a column",
            )


def _replacing(old: Ratings, new: Ratings) -> Ratings:
    """The new ratings, in place of all that their users had."""
    return Ratings.joined(old.take(~np.isin(old.pairs.users, new.pairs.users)), new)


def export(booster: Any, n_trees: int) -> Trees:
    """A histogram booster's first trees, without the constant that it starts from."""
    trees = [predictor.nodes for (predictor,) in booster._predictors[: max(1, n_trees)]]
    nodes, sizes = np.concatenate(trees), [len(tree) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    is_leaf = nodes["is_leaf"] == 1
    missing = np.where(nodes["missing_go_to_left"], nodes["left"], nodes["right"])
    children = np.column_stack([nodes["left"], nodes["right"], missing])
    splits = nodes[~is_leaf]
    # A split of the missing from all the rest has an infinite threshold.
    thresholds = nodes["num_threshold"].clip(-1e300, 1e300)
    gains = np.bincount(splits["feature_idx"], splits["gain"], booster.n_features_in_)
    return Trees(
        roots.astype(np.int32),
        np.where(is_leaf, -1, nodes["feature_idx"]).astype(np.int32),
        np.where(is_leaf, nodes["value"] * (n_trees > 0), thresholds),
        (children + roots.repeat(sizes)[:, None]).astype(np.int32),
        np.asarray(gains * (n_trees > 0), np.float64),
    )


Fraction = Annotated[float, Field(gt=0, le=1)]
MAX_ROWS = 1_000_000
MIN_RATINGS = 20
_TREES_PER_EPOCH, _PATIENCE = 100, 20
_START_PENALTY, _MIX_PENALTY = 30.0, 10.0
_ASIDE = 7  # One user in so many.


@with_settings
class BoostedTrees(Estimator):
    """Histogram gradient boosting on counts and means of crosses, times, context and side tables.

    An epoch adds a hundred trees. None are added once a tenth of the rows, held out, stop gaining.
    """

    n_epochs: Count = 8
    learning_rate: Fraction = 0.05
    n_leaves: Annotated[int, Field(ge=2, le=4096)] = 16
    min_leaf: Count = 200
    """The fewest rows in a leaf. On small data it is a hundredth of the rows, if that is less."""
    reg: NonNegative = 50.0
    """The L2 penalty on the leaves, as a number of imagined rows."""
    feature_share: Fraction = 0.25
    """Of the features, that each split may choose from."""

    version: ClassVar[int] = 2
    reads_context: ClassVar[bool] = True
    reads_side_features: ClassVar[bool] = True
    role: ClassVar[Role] = Role.RERANKER
    purpose = "Trees over context, times, side tables and the other members' predictions."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return (_OfCandidates if data.negative_rate else _OfRatings)(self, data, rng)

    def why_not(self, data: Dataset) -> str | None:
        return f"it needs {MIN_RATINGS} ratings" if len(data.ratings) < MIN_RATINGS else None

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        return 3_000 * min(n_ratings, MAX_ROWS) + 150 * n_ratings


class _Examples(NamedTuple):
    tabulator: Tabulator
    start: Start
    names: tuple[str, ...]
    table: Floats
    starts: Floats
    truth: Floats
    users: Codes


def _examples(data: Dataset) -> _Examples:
    tabulator, pairs, truth = Tabulator.of(data), data.ratings.pairs, data.ratings.values
    rows = np.arange(len(truth))
    if not data.negative_rate:
        pairs = pairs.with_columns({PART: tabulator.known.pairs.context[PART]})
        rows = np.flatnonzero(tabulator.parts != TRAIN_ONLY)
    if len(rows) > MAX_ROWS:
        rows = np.sort(np.random.default_rng(0).choice(rows, MAX_ROWS, replace=False))
    if len(rows) < len(truth):
        pairs, truth = pairs.take(rows), truth[rows]

    start = (_fit_log_odds if data.negative_rate else _fit_start)(pairs.estimates(), truth)
    names, table = tabulator.tabulate(pairs, starts := start(pairs))
    table[:, np.isnan(table).all(axis=0)] = 0  # scikit-learn cannot bin an empty column.
    return _Examples(tabulator, start, tuple(names), table, starts, truth, pairs.users)


def _fit_log_odds(members: Floats, truth: Floats) -> Start:
    sample = slice(None, None, 1 + len(truth) // 200_000)
    fit = LogisticRegression(solver="newton-cholesky")
    fit.fit(members[sample].astype(np.float64), truth[sample])
    return Start(float(fit.intercept_[0]), fit.coef_[0])


def _fit_start(members: Floats, truth: Floats) -> Start:
    """Like the stacker, a ridge that pulls towards equal weights."""
    if not (count := members.shape[1]):
        return Start(float(truth.mean()), np.empty(0))
    ridge = Ridge(alpha=_START_PENALTY * (float(truth.var()) or 1))
    ridge.fit(members.astype(np.float64), truth - members.mean(axis=1, dtype=np.float64))
    return Start(float(ridge.intercept_), ridge.coef_ + 1 / count)


def _settings_for_sklearn(
    settings: BoostedTrees, n_rows: int, rng: np.random.Generator
) -> dict[str, Any]:
    return {
        "learning_rate": settings.learning_rate,
        "max_iter": _TREES_PER_EPOCH,
        "max_leaf_nodes": settings.n_leaves,
        "min_samples_leaf": min(settings.min_leaf, 5 + n_rows // 100),
        "l2_regularization": settings.reg,
        "max_features": float(settings.feature_share),
        "warm_start": True,
        "random_state": int(rng.integers(2**31)),
    }


def _grow(booster: Any, table: Floats, targets: Floats) -> None:
    with threadpool_limits(1, user_api="openmp"):  # On more, its sums would have other bits.
        booster.fit(table, targets)
    booster.max_iter += _TREES_PER_EPOCH


class _OfRatings:
    """The trees learn what the start misses."""

    def __init__(self, settings: BoostedTrees, data: Dataset, rng: np.random.Generator) -> None:
        from sklearn.ensemble import HistGradientBoostingRegressor  # slow to import

        self.summary, self.examples, self.done = data.derived(summarise), _examples(data), False
        self.booster = HistGradientBoostingRegressor(
            **_settings_for_sklearn(settings, len(self.examples.table), rng),
            early_stopping=True,
            n_iter_no_change=_PATIENCE,
            tol=1e-5 * self.summary.spread**2,
        )

    def advance(self, threads: Threads) -> None:
        if not self.done:
            _grow(self.booster, self.examples.table, self.examples.truth - self.examples.starts)
            self.done = self.booster.n_iter_ + _TREES_PER_EPOCH < self.booster.max_iter

    def snapshot(self) -> Forest:
        tabulator, start, names, *_ = self.examples
        trees = export(self.booster, int(self.booster.validation_score_.argmax()))
        return Forest(self.summary.scale, tabulator, start, trees, names)


class _OfCandidates:
    """Trees need many hits to beat a line, so some users are set aside to weigh the two.

    Whole users, since one user's candidates recur in every fold, and trees would learn them.
    """

    def __init__(self, settings: BoostedTrees, data: Dataset, rng: np.random.Generator) -> None:
        from sklearn.ensemble import HistGradientBoostingClassifier

        self.tabulator, self.start, self.names, table, starts, truth, users = _examples(data)
        aside = np.unique(users, return_inverse=True)[1] % _ASIDE == 0
        if not 0 < truth[aside].sum() < truth.sum() / 2:
            aside = np.argsort(np.argsort(truth, kind="stable")) % _ASIDE == 0
        self.lesson = table[~aside], truth[~aside]
        self.table, self.starts, self.truth = table[aside], starts[aside], truth[aside]
        self.log_kept, self.n_trees, self.done = math.log(data.negative_rate or 1), 0, False
        chosen = _settings_for_sklearn(settings, len(table), rng)
        self.booster = HistGradientBoostingClassifier(**chosen, early_stopping=False)

    def advance(self, threads: Threads) -> None:
        if not self.done:
            _grow(self.booster, *self.lesson)
            with threadpool_limits(1, user_api="openmp"):
                stages = self.booster.staged_decision_function(self.table)
                losses = [_log_loss(odds, self.truth) for odds in stages]
            self.n_trees = 1 + int(np.argmin(losses))
            self.done = self.n_trees + _PATIENCE < len(losses)

    def snapshot(self) -> Forest:
        trees, even = export(self.booster, self.n_trees), np.array([0, 0.5, 0.5])
        terms = np.column_stack([np.ones(len(self.truth)), self.starts, trees.total(self.table)])

        def loss(weights: Any) -> tuple[float, Any]:
            odds, pull = terms @ weights, _MIX_PENALTY * (weights - even) * (even > 0)
            total = _log_loss(odds, self.truth) + pull @ (weights - even) / 2
            return total, terms.T @ (expit(odds) - self.truth) + pull

        constant, *weights = map(float, minimize(loss, even, jac=True, method="L-BFGS-B").x)
        mix = Mix(constant + self.log_kept, *weights)
        return Forest((0.0, 1.0), self.tabulator, self.start, trees, self.names, mix)


def _log_loss(odds: Any, truth: Floats) -> float:
    return float(np.sum(np.logaddexp(0, odds) - truth * odds))
