"""What a fitted member of an ensemble is: a scorer of rows, or a retriever of items."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Enum
from typing import Self

import numpy as np

from svdstack.arrays import Bounds, Codes, Floats
from svdstack.data.candidates import Candidates, ItemFilter, Top
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.queries import Queries
from svdstack.data.stored import Sizes, require, stored
from svdstack.metrics.metric import TrainingScale, from_scale, pairs_on, ratings_on

Prediction = Floats | Top
"""What a member gives: a number for each row, or a list for each query."""
FactorTables = tuple[Floats, Floats]
"""A row for each user, and one for each item, with the bias first. The two biases and the inner
product of the rest add up to the model's score."""


class Role(Enum):
    """What a member does. A run trains its members in this order."""

    RETRIEVER = "retriever"
    """Trained on interactions. It proposes candidates for a query, and scores given items."""
    SCORER = "scorer"
    """Trained on ratings. It predicts a number for each row."""
    RERANKER = "re-ranker"
    """Trained on held-out rows, with their features and the other members' predictions."""


@dataclass(frozen=True, eq=False)
class Fitted:
    """What training leaves: arrays over codes. An unknown code is a new user or item.

    A plain `Fitted` holds the place of a member that has predictions, but no model.
    """

    def similar(self, item: int) -> Floats | None:
        """Each item's similarity to this one, if the model has a measure of it."""
        return None

    @property
    def reads_context(self) -> bool:
        return False

    @property
    def columns_read(self) -> frozenset[str]:
        """The columns of context, and TIME, on which its predictions depend."""
        return frozenset()

    def importances(self) -> dict[str, float]:
        """Each feature's share in the fit, the largest first, for a model that has features."""
        return {}

    @property
    def nbytes(self) -> int:
        return _nbytes(self)


@dataclass(frozen=True, eq=False)
class Scorer(Fitted, ABC):
    """Predicts a number for each row of (user, item) and whatever columns the row has."""

    scale: Bounds
    """The lowest and the highest training rating."""

    @abstractmethod
    def estimate(self, pairs: Pairs) -> Floats:
        """Predictions before clipping."""

    @abstractmethod
    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        """A model for which the users in `new` have those ratings, in place of their old ones."""

    def predict(self, pairs: Pairs) -> Floats:
        return self.estimate(pairs).clip(*self.scale)

    def transposed(self) -> Self:
        """The same model with users and items swapped, if its dual is trained that way."""
        raise NotImplementedError

    def factors(self, users: Codes, items: Codes) -> FactorTables | None:
        """The users' and the items' factors, or None if this is no factor model."""
        return None


@dataclass(frozen=True, eq=False)
class Retriever(Fitted, ABC):
    """Scores items for a query's history. Scores only order items, and 0 means no evidence."""

    @abstractmethod
    def top(self, queries: Queries, n: int, item_filter: ItemFilter) -> Top:
        """Each query's `n` best items with a score above 0. Of two equal ones, the lower code."""

    @abstractmethod
    def score(self, queries: Queries, candidates: Candidates) -> Floats:
        """The exact score of each row."""

    @abstractmethod
    def similar(self, item: int) -> Floats: ...

    def factors(self, queries: Queries, items: Codes) -> FactorTables | None:
        """The users' and the items' factors, or None if this is no factor model."""
        return None

    @property
    def by_seed(self) -> Sequence[Retriever]:
        """The fits that it averages, or else itself."""
        return [self]


@stored("Rescaled")
@dataclass(frozen=True, eq=False)
class Rescaled(Scorer):
    """A scorer that was trained on transformed ratings, and here takes and gives plain ones."""

    inner: Scorer
    trained_on: TrainingScale

    def estimate(self, pairs: Pairs) -> Floats:
        estimates = self.inner.estimate(pairs_on(pairs, self.trained_on))
        return np.asarray(from_scale(estimates, self.trained_on))

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        both = (ratings_on(ratings, self.trained_on) for ratings in (new, trained_on))
        return replace(self, inner=self.inner.fold_in(*both))

    @property
    def columns_read(self) -> frozenset[str]:
        return self.inner.columns_read

    @property
    def reads_context(self) -> bool:
        return self.inner.reads_context

    def similar(self, item: int) -> Floats | None:
        return self.inner.similar(item)

    def factors(self, users: Codes, items: Codes) -> FactorTables | None:
        return self.inner.factors(users, items)

    def importances(self) -> dict[str, float]:
        return self.inner.importances()


@stored("Averaged")
@dataclass(frozen=True, eq=False)
class AveragedScorer(Scorer):
    """The mean of one model's fits from several seeds."""

    parts: tuple[Scorer, ...]

    def estimate(self, pairs: Pairs) -> Floats:
        return average([part.predict(pairs) for part in self.parts])

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        return replace(self, parts=tuple(part.fold_in(new, trained_on) for part in self.parts))

    def similar(self, item: int) -> Floats | None:
        return self.parts[0].similar(item)

    def factors(self, users: Codes, items: Codes) -> FactorTables | None:
        return _average_factors([part.factors(users, items) for part in self.parts])

    @property
    def reads_context(self) -> bool:
        return self.parts[0].reads_context

    @property
    def columns_read(self) -> frozenset[str]:
        return frozenset(name for part in self.parts for name in part.columns_read)

    def check(self, sizes: Sizes) -> None:
        require(self.parts, "there is nothing to average")


@stored("Merged")
@dataclass(frozen=True, eq=False)
class AveragedRetriever(Retriever):
    """The mean of one model's fits from several seeds."""

    parts: tuple[Retriever, ...]

    def top(self, queries: Queries, n: int, item_filter: ItemFilter) -> Top:
        return _average_lists([part.top(queries, n, item_filter) for part in self.parts])

    def score(self, queries: Queries, candidates: Candidates) -> Floats:
        return average([part.score(queries, candidates) for part in self.parts])

    def similar(self, item: int) -> Floats:
        return average([part.similar(item) for part in self.parts])

    def factors(self, queries: Queries, items: Codes) -> FactorTables | None:
        return _average_factors([part.factors(queries, items) for part in self.parts])

    @property
    def by_seed(self) -> Sequence[Retriever]:
        return self.parts

    def check(self, sizes: Sizes) -> None:
        require(self.parts, "there is nothing to average")


def lists_among(predictions: Mapping[str, Prediction]) -> dict[str, Top]:
    """The predictions that are retrievers' lists."""
    return {name: one for name, one in predictions.items() if isinstance(one, Top)}


def average_models(seeds: Sequence[Fitted]) -> Fitted:
    """One model's fits from one or more seeds, as one."""
    if len(seeds) == 1:
        return seeds[0]
    if scorers := tuple(fit for fit in seeds if isinstance(fit, Scorer)):
        return AveragedScorer(scorers[0].scale, scorers)
    return AveragedRetriever(tuple(fit for fit in seeds if isinstance(fit, Retriever)))


def average_predictions(seeds: Sequence[Prediction]) -> Prediction:
    """What `average_models` of the fits that gave these would give."""
    if len(seeds) == 1:
        return seeds[0]
    tops = [made for made in seeds if isinstance(made, Top)]
    return _average_lists(tops) if tops else average([np.asarray(made) for made in seeds])


def average(predictions: Sequence[Floats]) -> Floats:
    """The mean, summed in 64 bits so that it never leaves the range of its inputs."""
    if len(predictions) == 1:
        return predictions[0]
    return np.asarray(np.mean(predictions, axis=0, dtype=np.float64), np.float32)


def _average_lists(tops: Sequence[Top]) -> Top:
    """The items with the best mean of their normalised scores."""
    n_queries, length = tops[0].items.shape
    n_items = 1 + max(int(top.items.max(initial=0)) for top in tops)
    union = Candidates.union(np.arange(n_queries, dtype=np.int32), tops, length, n_items)
    return union.best(np.mean([union.scores_from(top) for top in tops], axis=0), length)


def _average_factors(models: list[FactorTables | None]) -> FactorTables | None:
    """The factors whose score is the mean of these models'."""
    if not (known := list(filter(None, models))):
        return None
    users, items = (
        np.column_stack(
            [average([t[:, 0] for t in side]), *(t[:, 1:] / len(side) ** 0.5 for t in side)]
        )
        for side in zip(*known, strict=True)
    )
    return users, items


def _nbytes(value: object) -> int:
    if is_dataclass(value):
        return sum(_nbytes(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, tuple | dict):
        return sum(map(_nbytes, value.values() if isinstance(value, dict) else value))
    return 0 if isinstance(value, np.generic) else int(getattr(value, "nbytes", 0))
