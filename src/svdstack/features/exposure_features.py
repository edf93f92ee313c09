"""The re-ranker's features from logged candidates: times shown, and click rates.

What was shown is no answer, so the rows that are being put in order may count too.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from svdstack.arrays import Codes, Doubles, Seconds
from svdstack.data.candidates import Candidates, run_starts
from svdstack.data.columns import NO_GROUP
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Pairs, Ratings, VisibleRows
from svdstack.data.repeats import among, pair_keys
from svdstack.data.stored import stored
from svdstack.data.times import DAY
from svdstack.features.interaction_features import Features, NamedFeatures, as_columns
from svdstack.features.rating_statistics import Timeline
from svdstack.features.target_encoding import Cross, CrossKeys, RowGroups, title

_WINDOWS = {
    "item": {"ten minutes": 600, "hour": 3_600, "six hours": 21_600, "two days": 2 * DAY},
    "pair": {"hour": 3_600},
    "user": {},
}
_PRIOR_ROWS = 10  # that are chosen at the overall rate, in every click rate


def logged(rows: Ratings) -> Ratings:
    """The rows that were shown as candidates, without those of a history."""
    assert rows.pairs.groups is not None
    return rows.take(rows.pairs.groups != NO_GROUP)


@stored("ClickRates")
@dataclass(frozen=True)
class ClickRates:
    """The smoothed mean label of the training rows that share a row's item, user or context."""

    crosses: tuple[Cross, ...]

    def fit(self, known: Ratings) -> Features:
        rows = logged(known)
        keys, centred, rates = CrossKeys(rows.pairs), rows.values - rows.values.mean(), {}
        for cross in self.crosses:
            groups = RowGroups(keys.of(cross))
            means = groups.sums(centred) / (groups.counts + _PRIOR_ROWS) / rows.values.max()
            rates[cross] = groups, np.where(groups.counts > 0, means, np.nan)

        def features(pairs: Pairs) -> NamedFeatures:
            asked = CrossKeys(pairs)
            for cross, (groups, means) in rates.items():
                yield f"{title(cross)}: click rate", means[groups.find(asked.of(cross))]

        return lambda queries, candidates: as_columns(features(candidates.pairs))


@stored("ExposureFeatures")
@dataclass(frozen=True)
class ExposureFeatures:
    """An item's age, and how often it was shown around a row's time, and to the row's user."""

    visible: VisibleRows
    real_times: bool

    def fit(self, known: Ratings) -> Features:
        trained = _Exposures(logged(known).pairs, self.real_times)
        firsts = np.full(known.pairs.items.max() + 2, np.nan)
        if known.pairs.times is not None:
            np.fmin.at(firsts, known.pairs.items, known.pairs.times)
        asked = lru_cache(1)(lambda shown: _Exposures(shown, self.real_times))

        def features(candidates: Candidates) -> NamedFeatures:
            pairs, sources = candidates.pairs, [trained]
            if candidates.shown is not None and self.visible != "none":
                sources.append(asked(candidates.shown))
            if not self.real_times:
                yield from _counts(sources[: 1 + (self.visible == "all")], pairs)
                return
            times = np.full(len(pairs), np.nanmax(firsts)) if pairs.times is None else pairs.times
            ages = times - firsts[known_or_last(pairs.items, len(firsts))]
            yield from _around(sources, pairs, times, ages, self.visible != "earlier")

        return lambda queries, candidates: as_columns(features(candidates))


class _Exposures:
    """Shown rows in order of time: each item's, each user's and each pair's."""

    def __init__(self, shown: Pairs, real_times: bool) -> None:
        self._keys = np.unique(pair_keys(shown.users, shown.items))
        times = shown.times if real_times and shown.times is not None else np.zeros(len(shown))
        sizes = np.diff(run_starts(shown.users, shown.groups))
        # An item that is one of few in its group is the more likely to be looked at.
        shares = np.repeat(1 / sizes, sizes).astype(np.float32)[:, None]
        self.timelines = {
            side: Timeline(self.codes(side, shown), times, shares) for side in _WINDOWS
        }

    def codes(self, side: str, pairs: Pairs) -> Codes:
        if side != "pair":
            return known_or_last(pairs.users if side == "user" else pairs.items, 2**29)
        keys = pair_keys(pairs.users, pairs.items)
        places = np.searchsorted(self._keys, keys)
        return np.where(among(keys, self._keys), places, len(self._keys)).astype(np.int32)


def _counts(sources: list[_Exposures], pairs: Pairs) -> NamedFeatures:
    """With no times, how often each item and each pair was shown in all."""
    for side in ("item", "pair"):
        counts = np.zeros(len(pairs))
        for one in sources:
            first, last = one.timelines[side].around(
                one.codes(side, pairs), np.zeros(len(pairs)), 0
            )
            counts += last - first
        yield f"{side}: times shown", np.log1p(counts)


def _around(
    sources: list[_Exposures], pairs: Pairs, times: Seconds, ages: Doubles, with_later: bool
) -> NamedFeatures:
    """Counts of showings before each row's time, and the times since. `with_later` adds after."""
    for side, windows in _WINDOWS.items():
        counts: dict[str, Doubles] = {}
        shortest: dict[str, Doubles] = {}
        longest: dict[str, Doubles] = {"first shown": ages} if side == "item" else {}
        for one in sources:
            timeline, codes = one.timelines[side], one.codes(side, pairs)
            before, after = timeline.around(codes, times, 0)
            for window, seconds in {**windows, "": np.inf}.items():
                start, end = timeline.around(codes, times, seconds)
                spans = {"before": (start, before)} | (
                    {"after": (after, end)} if with_later else {}
                )
                for when, (low, high) in spans.items():
                    name = f"shown in the {window} {when}" if window else f"shown {when}"
                    counts[name] = counts.get(name, 0) + (high - low)
                    if side == "item" and window == "hour":
                        name += ", by share of the group"
                        counts[name] = counts.get(name, 0) + timeline.sums(low, high)[:, 0]
            waits = [("last shown", shortest, before - 1), ("first shown", longest, start)]
            if with_later:
                waits += [("next shown", shortest, after), ("finally shown", longest, end - 1)]
            for name, found, places in waits:
                wait = timeline.seconds_to(places, codes, times)
                wait = -wait if name in ("last shown", "first shown") else wait
                pick = np.fmin if found is shortest else np.fmax
                found[name] = pick(found.get(name, np.nan), wait)
        for name, values in counts.items():
            yield f"{side}: {name}", np.log1p(values)
        for name, values in (shortest | longest).items():
            prefix = "time since" if name in ("last shown", "first shown") else "time until"
            yield f"{side}: {prefix} {name}", np.log1p(np.where(values > 0, values, np.nan))
    starts = run_starts(pairs.users, pairs.groups)
    since = times - np.minimum.reduceat(times, starts[:-1]).repeat(np.diff(starts))
    yield "time since the group's first row", np.log1p(since)
    yield "user: hour of the day", times / DAY % 1 * 24
