"""Nearest histories: the sessions that are most like a query's, or the users with like baskets."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import hstack

from svdstack.arrays import Codes, Floats, Offsets
from svdstack.data.interactions import Dataset
from svdstack.data.queries import Queries
from svdstack.data.sparse_rows import SparseRows
from svdstack.data.stored import Sizes, require, shaped, single_precision, stored, within
from svdstack.kernels.sequences import neighbours_votes
from svdstack.kernels.threads import Threads
from svdstack.kernels.top_k import NO_KEY, best_products, in_order
from svdstack.models.parameters import Count, Integers, Range, Uniform, with_settings
from svdstack.models.retrievers.base import Exponent, NeighbourCount, sequences
from svdstack.models.retrievers.scoring import SparseProduct, cosines
from svdstack.models.retrievers.sequential import Fraction, SequenceEstimator, Window


@stored("NearestHistories")
@dataclass(frozen=True, eq=False)
class NearestHistories:
    """Finds the trained histories that are most like a query's."""

    by_item: SparseRows
    """What a weight of 1 for each item adds to the similarity of its latest histories."""
    n_neighbours: int
    power: float

    def of(self, asking: SparseRows) -> SparseRows:
        """Each row's neighbours, with their similarities to the `power`, which add up to 1."""
        n_asking, n_trained = len(asking), self.by_item.n_columns
        best = np.full((n_asking, min(self.n_neighbours, n_trained)), NO_KEY)
        ones = np.ones(n_asking, np.float32), np.ones(n_trained, np.float32), np.float32(0)
        nobody = SparseRows.empty(n_asking, n_trained)
        best_products(0, 1, asking.arrays, self.by_item.arrays, nobody.arrays, ones, best)
        neighbours, similarities = in_order(best)
        shares = (similarities / similarities[:, :1].clip(1e-30)) ** np.float32(self.power)
        return SparseRows.of_table(neighbours, shares * (neighbours >= 0), n_trained).as_shares()

    def check(self, sizes: Sizes) -> None:
        within("the neighbourhoods", 1, 5000, self.n_neighbours)
        within("the similarities' power", 0, 4, self.power)
        within("the trained histories", 1, sizes.n_users, self.by_item.n_columns)


@with_settings
class HistoryNeighbours(SequenceEstimator):
    """A model that looks up the training histories that are most like the one that asks.

    Settings:
        n_neighbours: How many of the most similar histories vote.
        n_latest: An item leads only to so many histories, those that ended last. This bounds the
            time of a query.
        idf: In a similarity, an item counts for (its number of histories)^−idf.
        power: A neighbour's vote is in proportion to its similarity to this power.
        trend: A history's similarity is times exp(−trend × age). Age is 0 if it ends at the
            data's last time, and 1 if at its first.
    """

    n_neighbours: NeighbourCount = 200
    n_latest: Count = 1000
    idf: Exponent = 0.5
    power: Exponent = 1.0

    def nearest(self, data: Dataset, trained: SparseRows) -> NearestHistories:
        histories = data.derived(sequences)
        lasts = histories.starts[:-1].clip(max=len(histories.items) - 1)
        weights = self.freshness(data, lasts) / np.sqrt(trained.squares).clip(1e-30)
        order = np.argsort(-histories.times[lasts], kind="stable").astype(np.int32)
        by_item = trained.scaled(weights).take(order).transposed
        places = np.arange(len(by_item.columns)) - np.repeat(by_item.starts[:-1], by_item.sizes)
        latest = by_item.scaled(by_item.sizes_to(-self.idf)).where(places < self.n_latest)
        latest = replace(latest, columns=order[latest.columns])
        return NearestHistories(latest, self.n_neighbours, float(self.power))

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        return super().memory(n_ratings, n_users, n_items) + 40 * n_ratings

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return {
            "recency": Uniform(0, 2),
            "n_neighbours": Integers(50, 1000, log=True),
            "idf": Uniform(0, 1),
            "power": Uniform(0.3, 2.5),
            "trend": Uniform(0, 4),
        }


@with_settings
class SessionKNN(HistoryNeighbours):
    """Session k-nearest neighbours, with the late items of a query weighing more.

    A training session's similarity is Σ_j h_j / √(its number of items) over the items j that it
    shares with the query, where h_j is the sum of g^−recency over j's rows that are g steps from
    the query's end. The score of item i is the neighbours' weighted mean of (1 + d)^−fade over
    their rows of i, where d is the number of steps from the shared item with the highest h_j.

    Source: V-SKNN in Ludewig and Jannach (2018), Evaluation of Session-based Recommendation
    Algorithms; Garg et al. (2019), Sequence and Time Aware Neighborhood for Session-based
    Recommendations: STAN.

    Settings:
        window: How many steps of a query are read, and the largest d.
        fade: How fast a neighbour's items fade with their distance from the shared item.
        backward: The weight of those that came before the shared item.
        beta: A score is divided by the item's number of sessions to this power.
    """

    window: Window = 50
    fade: Exponent = 1.0
    backward: Fraction = 0.4
    beta: Fraction = 0.15

    purpose = "What the most similar sessions had next."

    def build(self, data: Dataset, threads: Threads) -> SessionVotes:
        histories = data.derived(sequences)
        sets = histories.weighted(np.ones(len(histories.items), np.float32), data.n_items)
        sets = replace(sets, values=np.ones_like(sets.values))
        ahead = np.arange(2, self.window + 2) ** -float(self.fade)
        counts = np.bincount(sets.columns, minlength=data.n_items).clip(1)
        return SessionVotes(
            self.step_weights(),
            SparseRows.diagonal(np.asarray(counts ** -float(self.beta), np.float32)),
            self.nearest(data, sets),
            (histories.starts, histories.items, histories.steps_back),
            np.r_[self.backward * ahead[::-1], 1, ahead].astype(np.float32),
        )

    def ranges(self, data: Dataset) -> dict[str, Range]:
        own = {"fade": Uniform(0, 2), "backward": Uniform(0, 1), "beta": Uniform(0, 0.5)}
        return super().ranges(data) | own


@stored("SessionVotes")
@dataclass(frozen=True, eq=False)
class SessionVotes(SparseProduct):
    """`links` is diagonal, with what each item's votes are worth."""

    nearest: NearestHistories
    sessions: tuple[Offsets, Codes, Codes]
    """The starts, items and steps back of the trained `Sequences`."""
    by_gap: Floats

    def similar(self, item: int) -> Floats:
        return cosines(self.nearest.by_item, item)

    def _left(self, queries: Queries) -> SparseRows:
        asking, starts = self._history(queries), self.sessions[0]
        near = self.nearest.of(asking)
        lengths = np.r_[0, np.cumsum(starts[near.columns + 1] - starts[near.columns])]
        size = np.diff(lengths[near.starts]).clip(max=self.n_items).sum() + 1
        ends = np.zeros(len(asking) + 1, np.int64)
        room = ends, np.empty(size, np.int32), np.empty(size, np.float32)
        neighbours_votes(asking.arrays, near.arrays, self.sessions, self.by_gap, room, self.n_items)
        return SparseRows(ends, room[1][: ends[-1]], room[2][: ends[-1]], self.n_items)

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        starts, items, steps_back = self.sessions
        SparseRows(starts, items, np.zeros(items.shape, np.float32), self.n_items).check(sizes)
        shaped("the sessions' steps", items.shape, steps_back)
        shaped("the items' sessions", (self.n_items, len(starts) - 1), self.nearest.by_item)
        shaped("the items' weights", (self.n_items, self.n_items), self.links)
        require(self.by_gap.ndim == 1, "the gaps' weights are not a list")
        single_precision(self.by_gap)


@with_settings
class BasketKNN(HistoryNeighbours):
    """A user's own faded counts of items, mixed with those of the most similar users.

    A user's vector h has for each item the sum of g^−recency over the baskets that hold it, where
    g is 1 for the last basket, 2 for the one before, and so on. It is scaled to a length of 1. The
    score of item i is `own` × h_i, plus (1 − `own`) × the weighted mean of h_i over the users who
    are nearest by cosine.

    Source: TIFU-KNN in Hu, He, Gao and Zhang (2020), Modeling Personalized Item Frequency
    Information for Next-basket Recommendation.

    Settings:
        own: The share of the user's own counts.
    """

    recency: Exponent = 0.4
    n_neighbours: NeighbourCount = 300
    idf: Exponent = 0.0
    own: Fraction = 0.1

    purpose = "A user's own baskets and those of similar users, the late ones counting more."

    def build(self, data: Dataset, threads: Threads) -> BasketCounts:
        weights = self.step_weights()
        trained = _unit(weights.of_sequences(data.derived(sequences), data.n_items))
        own = SparseRows.diagonal(np.full(data.n_items, self.own, np.float32))
        links = SparseRows.stacked(own, replace(trained, values=trained.values * (1 - self.own)))
        return BasketCounts(weights, links, self.nearest(data, trained))

    def ranges(self, data: Dataset) -> dict[str, Range]:
        return super().ranges(data) | {"own": Uniform(0.02, 0.9, log=True)}


@stored("BasketCounts")
@dataclass(frozen=True, eq=False)
class BasketCounts(SparseProduct):
    """`links` has a row for each item of the query's own, and then one for each neighbour."""

    nearest: NearestHistories

    def similar(self, item: int) -> Floats:
        return cosines(self.nearest.by_item, item)

    def _left(self, queries: Queries) -> SparseRows:
        asking = _unit(self._history(queries))
        return SparseRows.of(hstack([asking.matrix, self.nearest.of(asking).matrix], "csr"))

    def check(self, sizes: Sizes) -> None:
        super().check(sizes)
        n_trained = len(self.links) - self.n_items
        shaped("the items' users", (self.n_items, n_trained), self.nearest.by_item)


def _unit(rows: SparseRows) -> SparseRows:
    return rows.scaled(1 / np.sqrt(rows.squares).clip(1e-30))
