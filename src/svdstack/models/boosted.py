"""Boosted trees over a row's features, and in a run over the other members' predictions too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_limits

from svdstack.features.columns import PART
from svdstack.features.ratings import Dataset, Floats, summarise
from svdstack.features.splits import NEVER
from svdstack.features.tabulating import Tabulator
from svdstack.models.estimator import Count, Estimator, NonNegative, Trainer
from svdstack.models.sklearn_trees import export
from svdstack.models.threads import Threads
from svdstack.models.trained.forest import Forest, Start

Fraction = Annotated[float, Field(gt=0, le=1)]
MAX_ROWS = 1_000_000
MIN_RATINGS = 20
_TREES_PER_EPOCH, _PATIENCE = 100, 20
_START_PENALTY = 30.0


@dataclass(kw_only=True, eq=False, repr=False)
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

    reads_context: ClassVar[bool] = True
    reads_side_features: ClassVar[bool] = True
    reads_members: ClassVar[bool] = True

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return _Trainer(self, data, rng)

    def why_not(self, data: Dataset) -> str | None:
        return f"it needs {MIN_RATINGS} ratings" if len(data.ratings) < MIN_RATINGS else None

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        return 3_000 * min(n_ratings, MAX_ROWS) + 150 * n_ratings


class _Examples(NamedTuple):
    tabulator: Tabulator
    start: Start
    names: tuple[str, ...]
    table: Floats
    residuals: Floats


def _examples(data: Dataset) -> _Examples:
    tabulator = Tabulator.of(data)
    rows = np.flatnonzero(tabulator.parts != NEVER)
    if len(rows) > MAX_ROWS:
        rows = np.sort(np.random.default_rng(0).choice(rows, MAX_ROWS, replace=False))
    pairs = data.ratings.pairs.with_columns({PART: tabulator.known.pairs.context[PART]}).take(rows)
    truth = data.ratings.values[rows]
    start = _fit_start(pairs.estimates(), truth)
    names, table = tabulator.tabulate(pairs, starts := start(pairs))
    table[:, np.isnan(table).all(axis=0)] = 0  # scikit-learn cannot bin an empty column.
    return _Examples(tabulator, start, tuple(names), table, truth - starts)


def _fit_start(members: Floats, truth: Floats) -> Start:
    """Like the stacker, a ridge that pulls towards equal weights."""
    if not (count := members.shape[1]):
        return Start(float(truth.mean()), np.empty(0))
    ridge = Ridge(alpha=_START_PENALTY * (float(truth.var()) or 1))
    ridge.fit(members.astype(np.float64), truth - members.mean(axis=1, dtype=np.float64))
    return Start(float(ridge.intercept_), ridge.coef_ + 1 / count)


class _Trainer:
    def __init__(self, settings: BoostedTrees, data: Dataset, rng: np.random.Generator) -> None:
        from sklearn.ensemble import HistGradientBoostingRegressor  # slow to import

        self.summary, self.examples = data.derived(summarise), _examples(data)
        self.done = False
        self.booster = HistGradientBoostingRegressor(
            learning_rate=settings.learning_rate,
            max_iter=_TREES_PER_EPOCH,
            max_leaf_nodes=settings.n_leaves,
            min_samples_leaf=min(settings.min_leaf, 5 + len(self.examples.table) // 100),
            l2_regularization=settings.reg,
            max_features=float(settings.feature_share),
            early_stopping=True,
            n_iter_no_change=_PATIENCE,
            tol=1e-5 * self.summary.spread**2,
            warm_start=True,
            random_state=int(rng.integers(2**31)),
        )

    def advance(self, threads: Threads) -> None:
        if self.done:
            return
        with threadpool_limits(1, user_api="openmp"):  # On more, its sums would have other bits.
            self.booster.fit(self.examples.table, self.examples.residuals)
        self.done = self.booster.n_iter_ < self.booster.max_iter
        self.booster.max_iter += _TREES_PER_EPOCH

    def snapshot(self) -> Forest:
        tabulator, start, names, *_ = self.examples
        trees = export(self.booster, int(self.booster.validation_score_.argmax()))
        return Forest(self.summary.scale, tabulator, start, trees, names)
