"""What every retriever's estimator shares: history weights, `fit`, and limits on its work."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Protocol, Self

import numpy as np
from pydantic import Field

from svdstack.arrays import Mask
from svdstack.data.interactions import Dataset, Implicit, Pairs
from svdstack.data.queries import Histories, Queries, Sequences
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.times import places_within
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.feedback import ImplicitFeedback
from svdstack.ensemble.members import Retriever, Role
from svdstack.ensemble.output import Output
from svdstack.ensemble.retrieval import Depth, TopLists
from svdstack.errors import InputError
from svdstack.features.event_features import conversion_by_kind
from svdstack.features.outliers import winsorised
from svdstack.io.duplicates import decide_allow_seen
from svdstack.io.estimator_input import (
    as_positives,
    check_no_times_are_taken_for_counts,
    read_later_rows,
)
from svdstack.io.options import ReadOptions
from svdstack.kernels.threads import Threads
from svdstack.metrics.evaluator import score_lists
from svdstack.metrics.metric import RMSE, Metric
from svdstack.metrics.registry import list_metric
from svdstack.models.estimator import Estimator, OnEpoch, OneStep
from svdstack.models.parameters import Count, Range, Uniform, with_settings
from svdstack.models.retrievers.scoring import HistoryWeights

Exponent = Annotated[float, Field(ge=0, le=4)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
PositiveWeight = Annotated[float, Field(ge=1e-6, le=1e6)]
NeighbourCount = Annotated[int, Field(ge=1, le=5000)]

_SCORE = list_metric("map", 10)
MAX_TERMS = 1e11
"""The most multiply-adds in one fit, or in lists for all users: a few minutes of one core."""


class RetrieverTrainer(Protocol):
    """A fit under way. It advances one epoch at a time."""

    def advance(self, threads: Threads) -> None: ...

    def snapshot(self) -> Retriever: ...


@with_settings
class RetrievalEstimator(Estimator):
    """A model of interactions. Every row of its data is a positive, and a row's value is a count.

    In the formulas h_j is the weight of item j in the history that asks: log2(1 + count), faded
    by `recency`.

    Settings:
        recency: With times, an interaction weighs (its distance from the end of the history) to
            the power −recency when that history asks for a list. Training ignores it.
        conversion: With `--target-event`, an event counts for its kind's conversion rate to this
            power, in training and in a history. With 0, all kinds count alike.
        n_epochs: Not used, since the model is computed in one step.
        dual: Not used, since the model has no dual.
    """

    n_epochs: Count = 1
    recency: Exponent = 0.0
    conversion: Exponent = 0.4

    role: ClassVar[Role] = Role.RETRIEVER
    has_dual: ClassVar[bool] = False
    proposes_only_seen: ClassVar[bool] = False
    needs_history: ClassVar[bool] = True

    @abstractmethod
    def trainer(self, data: Dataset, rng: np.random.Generator) -> RetrieverTrainer: ...

    @abstractmethod
    def ranges(self, data: Dataset) -> dict[str, Range]:
        """The search space, apart from `recency` and `conversion`."""

    def is_slow(self, data: Dataset) -> bool:
        """Whether its trials would cost more than all other members' together."""
        return False

    def search_space(self, data: Dataset) -> dict[str, Range]:
        if self.is_slow(data):
            return {}
        space = self.ranges(data)
        if data.ratings.pairs.times is not None:
            space["recency"] = Uniform(0, 1.5)
        if data.events is not None:
            space["conversion"] = Uniform(0, 1.2)
        return space

    def for_later_rows(self, data: Dataset) -> dict[str, float]:
        """The settings to start from where the test follows the training rows in time."""
        return {} if data.ratings.pairs.times is None else {"recency": 0.5}

    def why_not(self, data: Dataset) -> str | None:
        if not len(data.ratings):
            return "there are no interactions"
        if not data.ratings.values.min() >= 0:
            return "a count or confidence is below 0"
        return None

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        """The bytes of the interactions by user and by item. Each model adds its own."""
        return 40 * n_ratings + 40 * (n_users + n_items)

    def history_weights(self, data: Dataset) -> HistoryWeights:
        return HistoryWeights(float(self.recency), data.clipped_to, self._by_event(data))

    def _by_event(self, data: Dataset) -> tuple[float, ...]:
        """What each kind of event counts for. The mean is 1, so that penalties keep their scale."""
        if data.events is None:
            return ()
        weights = data.derived(conversion_by_kind) ** self.conversion
        return tuple((weights / weights[data.events].mean()).tolist())

    def train(
        self, data: Dataset, on_epoch: OnEpoch | None = None, metric: Metric = RMSE
    ) -> Retriever:
        self._check_usable(data)
        data = winsorised(data)
        if data.events is not None:
            counts = np.array(self._by_event(data), np.float32)[data.events]
            data = replace(data, ratings=replace(data.ratings, values=counts))
        with self._training() as threads:
            trainer = self.trainer(data, np.random.default_rng(self.random_state))
            for epoch in range(1, self.n_epochs + 1):
                trainer.advance(threads)
                if on_epoch:
                    on_epoch(epoch, self.n_epochs, trainer.snapshot)
            return trainer.snapshot()

    def fit(
        self,
        X: Any,
        y: Any = None,
        history: Any = None,
        user_features: Any = None,
        item_features: Any = None,
        *,
        allow_seen: bool | None = None,
    ) -> Self:
        """Learn from rows of user, item and optionally a time.

        Any counts or labels are `y`, or a column of `X` as in a file. A row with 0 is left out.
        As in a run, lists hold seen items if users come back to them, unless `allow_seen` says.
        """
        if history is not None:
            raise InputError(
                "For a retriever, history is more interactions. Add its rows to X, and drop "
                "history=."
            )
        frame, counts = as_positives(X, y)
        if y is None and (self.recency or getattr(self, "trend", 0)):
            check_no_times_are_taken_for_counts(X)
        if self.proposes_only_seen and allow_seen is False:
            raise InputError(f"{type(self).__name__} proposes only seen items. Drop allow_seen=.")
        tables = {"history": None, "user_features": user_features, "item_features": item_features}
        options = ReadOptions(context=False, implicit=True)
        users, items, data, layout = self._encoded(frame, counts, tables, options)
        rows, retriever = data.ratings, self.train(data)
        options = ReadOptions(implicit=True, allow_seen=allow_seen)
        allow_seen = self.proposes_only_seen or decide_allow_seen(rows, len(rows), None, options)[0]
        model = Ensemble(
            users,
            items,
            rows,
            {type(self).__name__: retriever},
            None,
            layout,
            output=Output("list"),
            feedback=ImplicitFeedback(Implicit(allow_seen=allow_seen)),
            retrieval=TopLists(Depth.of(1, 1)),
        )
        return self._keep(model, frame)

    def score(self, X: Any, y: Any = None) -> float:
        """MAP@10 of the lists for the users of `X`, whose rows are their held-out positives.

        An unknown user gets the fallback list, and an unknown item is a miss. If most users are
        unknown, as in folds of sorted rows, half of each one's rows are folded in instead, and the
        other half are the positives.
        """
        model = self._model()
        frame, counts = as_positives(X, y, model.known)
        rows = read_later_rows(frame, model.known)
        users, user_codes = model.users.extend(rows.users)
        items, item_codes = model.items.extend(rows.items)
        asked, positives = np.unique(user_codes), Pairs(user_codes, item_codes, rows.times)
        if np.mean(asked >= len(model.users)) > 0.5:
            given = _first_halves(positives) & (user_codes >= len(model.users))
            given &= item_codes < len(model.items)
            if given.any():
                model, positives = (
                    model.fold_in(frame[given], counts[given]),
                    positives.take(~given),
                )
        found = model.recommend(users.decode(asked), _SCORE.length, fallback=True)
        lists = np.full((len(asked), _SCORE.length), -1, np.int32)
        owners = np.searchsorted(asked, users.encode(found["user"]))
        lists[owners, places_within(owners)] = items.encode(found["item"])
        return float(score_lists(_SCORE, asked, lists, positives).mean())


@with_settings
class OneStepEstimator(RetrievalEstimator):
    """A model with no epochs."""

    uses_seed: ClassVar[bool] = False

    @abstractmethod
    def build(self, data: Dataset, threads: Threads) -> Retriever: ...

    def trainer(self, data: Dataset, rng: np.random.Generator) -> RetrieverTrainer:
        return OneStep(lambda threads: self.build(data, threads))


def _first_halves(pairs: Pairs) -> Mask:
    """Marks half of each user's rows, rounded down: the earlier ones, or else any."""
    keys = [np.random.default_rng(0).random(len(pairs)), pairs.times, pairs.users]
    order = np.lexsort([key for key in keys if key is not None])
    users, marks = pairs.users[order], np.empty(len(pairs), bool)
    marks[order] = places_within(users) < np.bincount(users)[users] // 2
    return marks


def by_user(data: Dataset) -> SparseRows:
    """The matrix that models learn from: log2(1 + count). Recency plays no part in it."""
    return data.derived(_counts)


def _counts(data: Dataset) -> SparseRows:
    return every_user(data).counts().rows


def every_user(data: Dataset) -> Queries:
    """A query for each user, with all their training rows as its history."""
    return Histories(data.ratings, data.n_items).queries(np.arange(data.n_users, dtype=np.int32))


def sequences(data: Dataset) -> Sequences:
    """Every user's interactions in order. Get it by `data.derived`, so that fits share it."""
    return every_user(data).sequences


def by_item(data: Dataset) -> SparseRows:
    return by_user(data).transposed


def discounted(data: Dataset, discount: float) -> SparseRows:
    """A row for each item, such that a shared user adds their size^−discount to a product."""
    return by_item(data).scaled(columns=by_user(data).sizes_to(-discount / 2))


def pairs_within(rows: SparseRows) -> float:
    """How many pairs of entries share a row, which is the work of comparing all the columns."""
    return float(np.square(rows.sizes, dtype=np.float64).sum())


def too_slow(n_terms: float, job: str) -> str | None:
    if n_terms <= MAX_TERMS:
        return None
    return f"{job} would take about {n_terms:.0e} steps, and the limit is {MAX_TERMS:.0e}"
