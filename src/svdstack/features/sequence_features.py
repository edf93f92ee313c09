"""The re-ranker's features from the order of a history, and from what followed what in training."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, diags_array

from svdstack.arrays import Codes, Floats
from svdstack.data.candidates import Candidates
from svdstack.data.ids import known_or_last
from svdstack.data.interactions import Ratings, SideFeatures
from svdstack.data.queries import Histories, Queries, Sequences, with_items_below
from svdstack.data.repeats import distinct_pairs, pair_keys, places_among
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import stored
from svdstack.features.interaction_features import Features, NamedFeatures, as_columns
from svdstack.kernels.linear_algebra import sparse_row_products
from svdstack.kernels.top_k import chosen_products

_WINDOW = 3  # steps within which two items count as near
_RECENT_STEPS, _FADING = 20, 0.8
_LARGEST_STEP = 100  # Pairs grow with the square of a basket, so larger ones give none.
_PRIOR_COUNT = 5
_PERIODS = {"500th": 1 / 500, "50th": 1 / 50}
"""Shares of the training data's span, to either side of a query's time."""


@stored("SequenceFeatures")
@dataclass(frozen=True, eq=False)
class SequenceFeatures:
    """A candidate against the history's last step, its second last, and all of it."""

    real_times: bool
    """Whether the times are real ones, and do not only stand for an order."""
    item_features: SparseRows | None = None
    """A row of side values for each item."""

    def fit(self, known: Ratings) -> Features:
        fitted = _Fitted(self, known.interactions())
        return lambda queries, candidates: as_columns(fitted.features(queries, candidates))


def side_indicators(side: SideFeatures | None, n_rows: int) -> SparseRows:
    """The side features without standardised numbers, which can be negative. Their bins remain."""
    if side is None:
        return SparseRows.empty(n_rows, 0)
    signed = side.matrix.indices[side.matrix.data < 0]
    rows = SparseRows.of(side.matrix[:, np.setdiff1d(np.arange(side.matrix.shape[1]), signed)])
    return rows.take(np.arange(n_rows))


class _Fitted:
    def __init__(self, source: SequenceFeatures, known: Ratings) -> None:
        pairs, self._source = known.pairs, source
        self._n_items = n_items = int(pairs.items.max()) + 2  # The last stands for all others.
        users = np.arange(pairs.users.max() + 1, dtype=np.int32)
        sequences = Histories(known, n_items).queries(users).sequences
        self._counts = counts = np.bincount(pairs.items, minlength=n_items)
        n_users = np.bincount(distinct_pairs(pairs).items, minlength=n_items)
        self._repeat_rates = (counts - n_users) / (counts + _PRIOR_COUNT)
        by_gap = _transitions(sequences, n_items)
        scales = diags_array((counts + _PRIOR_COUNT) ** -0.5)
        after = scales @ sum(table / gap for gap, table in enumerate(by_gap, 1)) @ scales
        self._next, self._after = SparseRows.of(by_gap[0]), SparseRows.of(after)
        self._before, self._near = self._after.transposed, SparseRows.of(after + after.T)
        if source.real_times and pairs.times is not None:
            self._start, self._span = pairs.times.min(), np.ptp(pairs.times) or 1
            # One number for an item and a time, in which items lie too far apart to be confused.
            self._moments = np.sort(2.0 * pairs.items + (pairs.times - self._start) / self._span)

    def features(self, queries: Queries, candidates: Candidates) -> NamedFeatures:
        history, asking = queries.sequences, candidates.query_of_row
        items = known_or_last(candidates.pairs.items, self._n_items).astype(np.int32)
        back, owners = history.steps_back, history.owners
        faded = (_FADING**back * (back < _RECENT_STEPS)).astype(np.float32)
        parts = {"last step": back == 0, "second last step": back == 1, "recent steps": faded}
        shares = {
            name: history.weighted(part.astype(np.float32), candidates.n_items).as_shares()
            for name, part in parts.items()
        }

        def product(part: str, table: SparseRows) -> Floats:
            left = with_items_below(shares[part], self._n_items)
            return chosen_products(
                left.arrays, table.arrays, self._n_items, candidates.starts, items
            )

        followed = product("last step", self._next)
        counts = with_items_below(shares["last step"], self._n_items).matrix @ self._counts
        yield "last step: times that it came next", np.log1p(followed)
        yield "last step: its share of what came next", followed / (counts + _PRIOR_COUNT)[asking]
        yield "last step: its count", np.log1p(counts)[asking]
        for part in ("last step", "second last step"):
            yield f"{part}: similarity, after", product(part, self._after)
            yield f"{part}: similarity, before", product(part, self._before)
        yield "recent steps: similarity", product("recent steps", self._near)

        n_steps = np.zeros(len(queries))
        np.maximum.at(n_steps, owners, back + 1.0)
        had, firsts, groups = np.unique(
            pair_keys(owners, history.items), return_index=True, return_inverse=True
        )
        rows = places_among(pair_keys(asking, candidates.pairs.items), had)
        sizes = np.diff(history.starts).clip(1)
        yield "history: steps", np.log1p(n_steps)[asking]
        n_distinct = np.bincount(had >> 32, minlength=len(queries))
        yield "history: share of repeats", (1 - n_distinct / sizes)[asking]
        yield "item: share of repeats", self._repeat_rates[items]
        yield "steps since had", np.append(back[firsts].clip(max=2_000), np.nan)[rows]
        yield "times had, faded", np.bincount(groups, faded, len(had) + 1)[rows]
        times_had = np.bincount(groups, minlength=len(had) + 1)[rows]
        yield "share of steps that had it", times_had / n_steps.clip(1)[asking]

        if (side := self._source.item_features) is not None:
            codes = known_or_last(candidates.pairs.items, len(side)).astype(np.int32)
            for part, weights in shares.items():
                values = SparseRows.of(with_items_below(weights, len(side)).matrix @ side.matrix)
                sums = sparse_row_products(
                    values.arrays, candidates.starts, side.arrays, codes, side.n_columns
                )
                yield f"{part}: share of its side values", sums / side.sizes_to(1)[codes]
        if self._source.real_times:
            yield from self._around_the_last_step(history, asking, items)

    def _around_the_last_step(
        self, history: Sequences, asking: Codes, items: Codes
    ) -> NamedFeatures:
        times = np.full((2, len(history.starts) - 1), np.nan)
        for back, theirs in enumerate(times):
            in_step = history.steps_back == back
            theirs[history.owners[in_step]] = history.times[in_step]
        yield "history: time between the last two steps", np.log1p(times[0] - times[1])[asking]
        now = np.nan_to_num((times[0] - self._start) / self._span, nan=1).clip(0, 1)
        moments = 2.0 * items + now[asking]
        middle = np.searchsorted(self._moments, moments)
        for name, share in _PERIODS.items():
            first, last = (np.searchsorted(self._moments, moments + by) for by in (-share, share))
            yield f"item: count in the {name} before", np.log1p(middle - first)
            yield f"item: count in the {name} after", np.log1p(last - middle)
            out_of = self._counts[items] + _PRIOR_COUNT
            yield f"item: share within a {name}", (last - first) / out_of


def _transitions(sequences: Sequences, n_items: int) -> list[csr_array]:
    """For each gap from one step up: how often the column's item came so long after the row's."""
    is_first = (np.diff(sequences.steps_back, prepend=-1) != 0) | (
        np.diff(sequences.owners, prepend=-1) != 0
    )
    steps, back = is_first.cumsum() - 1, sequences.steps_back[is_first]
    sizes = np.bincount(steps)[steps]
    weights = (sizes <= _LARGEST_STEP) * sizes.astype(np.float32) ** -0.5
    items = csr_array((weights, (steps, sequences.items)), (len(back), n_items))
    items.eliminate_zeros()
    earlier = (np.flatnonzero(back >= gap) for gap in range(1, _WINDOW + 1))
    return [csr_array(items[rows].T @ items[rows - gap]) for gap, rows in enumerate(earlier, 1)]
