"""Several kinds of event: how often each leads to the target kind, and the re-ranker's features."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Doubles, Floats
from svdstack.data.candidates import Candidates
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import TARGET_EVENT, Dataset, Ratings
from svdstack.data.queries import Queries
from svdstack.data.repeats import pair_keys, places_among
from svdstack.data.stored import stored
from svdstack.features.interaction_features import Ages, Features, NamedFeatures, as_columns

_PRIOR_PAIRS = 10  # that convert at the overall rate, in every user's and item's own rate
_HALF_LIFE = 0.05  # of a faded count, as a share of the training data's span


def conversion_by_kind(data: Dataset) -> Doubles:
    """For each kind's number, the share of the pairs with that kind that have the target too.

    A kind that training lacks, for which the last entry stands, gets the lowest of the others.
    """
    assert data.events is not None
    pairs = data.ratings.pairs
    events = _EventsByPair(pairs.users, pairs.items, data.events, None, int(data.events.max()))
    rates = events.conversion_rates()[:-1]
    rates[0] = 1
    occurs = events.counts.any(axis=1)
    return np.pad(np.where(occurs, rates, rates.min()), 1, constant_values=rates.min())


@stored("EventFeatures")
@dataclass(frozen=True)
class EventFeatures:
    """Each kind's count and recency for the user, the item and the pair, and conversion rates."""

    kinds: tuple[str, ...]

    def fit(self, known: Ratings) -> Features:
        fitted = _Fitted(self.kinds, known)
        return lambda queries, candidates: as_columns(fitted.features(queries, candidates))


class _EventsByPair:
    """The distinct pairs of some events. Each table has a row for each kind, the target first."""

    def __init__(
        self, users: Codes, items: Codes, events: Codes, ages: Floats | None, n_kinds: int
    ) -> None:
        self.keys, of_row = np.unique(pair_keys(users, items), return_inverse=True)
        known = events < TARGET_EVENT + n_kinds
        at = events[known] - TARGET_EVENT, of_row[known]
        self.counts = np.zeros((n_kinds, len(self.keys)), np.float32)
        np.add.at(self.counts, at, 1)
        self.faded = self.least_ages = None
        if ages is not None:
            self.faded = np.zeros_like(self.counts)
            self.least_ages = np.full_like(self.counts, np.nan)
            np.add.at(self.faded, at, 0.5 ** (ages[known] / _HALF_LIFE))
            np.fmin.at(self.least_ages, at, ages[known])

    @property
    def had(self) -> NDArray[np.bool_]:
        """Whether each pair has each kind, and in a last row whether it has any but the target."""
        return np.vstack([self.counts > 0, self.counts[1:].any(axis=0)])

    def conversion_rates(self) -> Doubles:
        """For each row of `had`, the share of those pairs that have the target."""
        had = self.had
        return np.asarray(((had & had[0]).sum(axis=1) + 0.5) / (had.sum(axis=1) + 1))


class _Fitted:
    def __init__(self, kinds: tuple[str, ...], known: Ratings) -> None:
        pairs, self._kinds = known.pairs, kinds
        self._ages = Ages(pairs.times)
        ages = None if pairs.times is None else self._ages(pairs.times)
        kinds_of_rows = known.values.astype(np.int32)
        events = _EventsByPair(pairs.users, pairs.items, kinds_of_rows, ages, len(kinds))
        self._usual_rates, self._n_items = events.conversion_rates(), int(pairs.items.max()) + 2
        self._items = dict(self._statistics(events, events.keys.astype(np.int32), self._n_items))

    def features(self, queries: Queries, candidates: Candidates) -> NamedFeatures:
        (owners, at), histories = queries.interactions, queries.histories
        assert histories.events is not None
        had, asking = histories.rows.pairs.take(at), candidates.query_of_row
        ages = None if had.times is None else self._ages(had.times)
        events = _EventsByPair(owners, had.items, histories.events[at], ages, len(self._kinds))
        for name, values in self._statistics(
            events, (events.keys >> 32).astype(np.int32), len(queries)
        ):
            yield f"user: {name}", values[asking]
        items = known_or_last(candidates.pairs.items, self._n_items)
        for name, values in self._items.items():
            yield f"item: {name}", values[items]
        rows = places_among(pair_keys(asking, candidates.pairs.items), events.keys)
        for n, kind in enumerate(self._kinds):
            yield f"pair: count of {kind}", np.log1p(np.append(events.counts[n], 0))[rows]
            if events.faded is not None and events.least_ages is not None:
                yield f"pair: faded count of {kind}", np.log1p(np.append(events.faded[n], 0))[rows]
                yield f"pair: time since {kind}", np.append(events.least_ages[n], np.nan)[rows]

    def _statistics(self, events: _EventsByPair, codes: Codes, n_codes: int) -> NamedFeatures:
        """Statistics of each user or item. `codes` has that of each pair."""
        for n, kind in enumerate(self._kinds):
            yield f"count of {kind}", np.log1p(np.bincount(codes, events.counts[n], n_codes))
            if events.faded is not None and events.least_ages is not None:
                faded = np.bincount(codes, events.faded[n], n_codes)
                least = np.full(n_codes, np.nan)
                np.fmin.at(least, codes, events.least_ages[n])
                yield f"faded count of {kind}", np.log1p(faded)
                yield f"time since {kind}", least
        had_target, *others = events.had
        names = *self._kinds[1:], "any other event"
        for name, had, usual in zip(names, others, self._usual_rates[1:], strict=True):
            converted = np.bincount(codes, had & had_target, n_codes) + _PRIOR_PAIRS * usual
            out_of = np.bincount(codes, had, n_codes) + _PRIOR_PAIRS
            yield f"conversion from {name}", converted / out_of
