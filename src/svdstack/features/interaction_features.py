"""The re-ranker's features of a (user, item) pair: counts, recency and popularity."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Floats, Offsets
from svdstack.data.columns import Column
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.repeats import Keys, among, pair_keys
from svdstack.data.stored import stored

_LATELY = {"twentieth": 0.05, "fifth": 0.2}
"""The windows for recent popularity, as the latest share of all the interactions."""

Features = Callable[[Pairs], dict[str, Column]]
"""A function from rows to their feature columns, by name."""


class FeatureSource(Protocol):
    def fit(self, known: Ratings) -> Features:
        """Fit the features on `known`: for a fold's rows, the training data without that fold."""


@stored("InteractionFeatures")
@dataclass(frozen=True)
class InteractionFeatures:
    """How many interactions the user and the item have, and how recent those are."""

    repeats: bool
    """Whether to add how often, and how long ago, the user had the item."""

    def fit(self, known: Ratings) -> Features:
        return _Statistics(known, self.repeats).columns


class _Statistics:
    def __init__(self, known: Ratings, repeats: bool) -> None:
        pairs = known.pairs
        self._ages = None
        if pairs.times is not None:  # from 0 for the latest to 1, so that folds compare
            ages = (pairs.times.max() - pairs.times) / (np.ptp(pairs.times) or 1)
            self._ages = ages.astype(np.float32)
        self._users = dict(self._about(pairs.users, pairs.items, known.values))
        self._items = dict(self._about(pairs.items, pairs.users, known.values))
        self._had: tuple[Keys, dict[str, Floats]] | None = None
        if repeats:
            keys, groups = np.unique(pair_keys(pairs.users, pairs.items), return_inverse=True)
            self._had = keys, dict(self._about_pairs(groups))

    def columns(self, pairs: Pairs) -> dict[str, Column]:
        found: dict[str, Floats] = {}
        sides = ("user", pairs.users, self._users), ("item", pairs.items, self._items)
        for side, codes, about in sides:
            at = known_or_last(codes, len(about["count"]))
            found |= {f"{side}: {name}": values[at] for name, values in about.items()}
        for side, other in (("item", "user"), ("user", "item")):
            usual = found[f"{other}: partners' count"]
            found[f"{side}: count, less the {other}'s usual"] = found[f"{side}: count"] - usual
        if self._had:
            (had, about), keys = self._had, pair_keys(pairs.users, pairs.items)
            rows = np.where(among(keys, had), np.searchsorted(had, keys), -1)
            found |= {name: values[rows] for name, values in about.items()}
        # Trees tell only 255 values apart, and there can be millions of rows.
        return {name: Column("number", found.pop(name).astype(np.float16)) for name in list(found)}

    def _about(self, codes: Codes, partners: Codes, values: Floats) -> Iterator[tuple[str, Floats]]:
        """Each with a last entry for unknown codes."""
        counts = np.bincount(codes, minlength=codes.max() + 2)

        def mean(each: NDArray[np.floating | np.bool_]) -> Floats:
            sums = np.bincount(codes, each, len(counts))
            return np.asarray(sums / np.where(counts, counts, np.nan), np.float32)

        yield "count", np.log1p(counts).astype(np.float32)
        yield "partners' count", mean(np.log1p(np.bincount(partners))[partners])
        yield "mean value", mean(values)
        if self._ages is not None:
            yield "mean age", mean(self._ages)
            for name, share in _LATELY.items():
                is_late = self._ages <= np.quantile(self._ages, share)
                yield f"share in the last {name}", mean(is_late)

    def _about_pairs(self, groups: Offsets) -> Iterator[tuple[str, Floats]]:
        """Each with a last entry for pairs that are new."""
        counts = np.bincount(groups, minlength=groups.max() + 2)
        yield "times had", counts.clip(max=2_000).astype(np.float32)
        if self._ages is not None:
            least = np.full(len(counts), np.nan, np.float32)
            np.fmin.at(least, groups, self._ages)
            yield "time since had", least
