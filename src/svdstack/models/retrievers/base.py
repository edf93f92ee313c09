"""What every model of interactions shares: recency, the dual, and the limits of its work."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from svdstack.arrays import Floats
from svdstack.data.interactions import Dataset, Implicit, Pairs
from svdstack.data.queries import History, interactions
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.times import places_within
from svdstack.ensemble.list_blend import ListBlend
from svdstack.ensemble.members import Retriever, Role
from svdstack.ensemble.retrieval import Depth
from svdstack.errors import InputError
from svdstack.io.duplicates import allows_seen
from svdstack.io.estimator_input import (
    as_positives,
    check_no_times_are_taken_for_counts,
    read_later_rows,
)
from svdstack.io.options import ReadOptions
from svdstack.kernels.threads import Threads
from svdstack.metrics.evaluator import score_lists
from svdstack.metrics.registry import list_metric
from svdstack.models.estimator import Estimator, OneStep, Trainer
from svdstack.models.parameters import Count, Range, Uniform, with_settings

Exponent = Annotated[float, Field(ge=0, le=4)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
PositiveWeight = Annotated[float, Field(ge=1e-6, le=1e6)]
Neighbourhood = Annotated[int, Field(ge=1, le=5000)]

_SCORE = list_metric("map", 10)
MAX_TERMS = 1e11
"""Of sparse sums in one fit, or in one list for every user: a few minutes of one core."""


@with_settings
class RetrievalEstimator(Estimator):
    """Every row of its data is a positive, and a row's value is a count. `train` gives a Scorer."""

    n_epochs: Count = 1
    recency: Exponent = 0.0
    """An interaction weighs (its distance from the end of its user's history)^−recency."""

    transposes_for_dual: ClassVar[bool] = False  # Recency and lists belong to the real users.
    has_dual: ClassVar[bool] = False
    role: ClassVar[Role] = Role.RETRIEVER
    proposes_only_seen: ClassVar[bool] = False

    @abstractmethod
    def ranges(self, data: Dataset) -> dict[str, Range]:
        """The search space but for `recency`."""

    def is_slow(self, data: Dataset) -> bool:
        """Whether its trials would cost more than all other members' together."""
        return False

    def search_space(self, data: Dataset) -> dict[str, Range]:
        if self.is_slow(data):
            return {}
        timed = data.ratings.pairs.times is not None
        return self.ranges(data) | ({"recency": Uniform(0, 1.5)} if timed else {})

    def for_later_rows(self, data: Dataset) -> dict[str, float]:
        """The settings to start from where the test follows the training rows in time."""
        return {} if data.ratings.pairs.times is None else {"recency": 0.5}

    def why_not(self, data: Dataset) -> str | None:
        if self.early_stopping:
            return "a ranking model does not stop early"
        if not len(data.ratings):
            return "there are no interactions"
        if not data.ratings.values.min() >= 0:
            return "a count or confidence is below 0"
        return None

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        """The interactions by user and by item, and a history. Each model adds its own."""
        return 40 * n_ratings + 40 * (n_users + n_items)

    def history(self, data: Dataset) -> History:
        return data.derived(interactions).history(self.recency)

    def fit(  # type: ignore[override]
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
                "For a ranker, history is more interactions. Add its rows to X, and drop history=."
            )
        frame, counts = as_positives(X, y)
        if y is None and (self.recency or getattr(self, "trend", 0)):
            check_no_times_are_taken_for_counts(X)
        if self.proposes_only_seen and allow_seen is False:
            raise InputError(f"{type(self).__name__} proposes only seen items. Drop allow_seen=.")
        super().fit(frame, counts, history, user_features, item_features)
        model, options = self.model_, ReadOptions(implicit=True, allow_seen=allow_seen)
        del self.model_  # The rows may yet be refused.
        rows = model.ratings
        allowed = self.proposes_only_seen or allows_seen(rows, len(rows), None, options, [])
        assert isinstance(model, ListBlend)
        self.model_ = replace(model, implicit=Implicit(allow_seen=allowed))
        return self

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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = tags.regressor_tags = None
        tags.target_tags.required = False
        return tags

    def _check_values(self, values: Floats) -> None:
        """Counts may all be equal."""

    def _as_blend(self, *parts: Any) -> ListBlend:
        return replace(ListBlend(*parts, implicit=Implicit(), depth=Depth.of(1, 1)), submits="list")


@with_settings
class OneStepEstimator(RetrievalEstimator):
    """A model with no epochs."""

    uses_seed: ClassVar[bool] = False

    @abstractmethod
    def build(self, data: Dataset, threads: Threads) -> Retriever: ...

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        return OneStep(lambda threads: self.build(data, threads))


def _first_halves(pairs: Pairs) -> NDArray[np.bool_]:
    """Marks half of each user's rows, rounded down: the earlier ones, or else any."""
    keys = [np.random.default_rng(0).random(len(pairs)), pairs.times, pairs.users]
    order = np.lexsort([key for key in keys if key is not None])
    users, marks = pairs.users[order], np.empty(len(pairs), bool)
    marks[order] = places_within(users) < np.bincount(users)[users] // 2
    return marks


def by_user(data: Dataset) -> SparseRows:
    """The damped counts that models learn from. Recency plays no part in them."""
    return data.derived(interactions).rows


def by_item(data: Dataset) -> SparseRows:
    return by_user(data).transposed


def pairs_within(rows: SparseRows) -> float:
    """How many pairs of entries share a row, which is the work of comparing all the columns."""
    return float(np.square(rows.sizes, dtype=np.float64).sum())


def too_slow(n_terms: float, job: str) -> str | None:
    if n_terms <= MAX_TERMS:
        return None
    return f"{job} would take about {n_terms:.0e} steps, and the limit is {MAX_TERMS:.0e}"
