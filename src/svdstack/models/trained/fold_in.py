"""Users' vectors from their ratings, with the items and the time effects held fixed.

A user starts from what the model's implicit sums make of their ratings. The rest of the vector is
a normal regression, whose prior is how that rest varies among the trained users. Training knew
more than that regression does, so a known user only moves by as much as the news moves it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.features.ids import Codes, known_or_last, rows_to_grow
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.features.times import TimeEffects
from svdstack.models.sparse import group_by
from svdstack.models.trained.embedding import Embedding
from svdstack.models.trained.fitted import Bounds
from svdstack.models.trained.links import Link, OrderedLink

Doubles = NDArray[np.float64]
_EXAMPLE_USERS = 2000
_NEWTON_STEPS = 4
_BIAS_SHRINKAGE = 5


class _Prior(NamedTuple):
    """The rest of a row is N(centre, rootᵀ root), and a rating's noise has this variance."""

    centre: Doubles
    root: Doubles
    noise: float


@dataclass(frozen=True)
class FoldIn:
    """The parts of a factor model that stay as they are. A row is a vector, and then a bias."""

    items: Embedding
    link: Link | OrderedLink
    times: TimeEffects
    scale: Bounds
    predict: Callable[[Pairs], Floats]

    def update(self, users: Embedding, new: Ratings, trained_on: Ratings) -> Embedding:
        """A copy of `users` in which those in `new` have these ratings, and not their old ones."""
        trained = np.unique(trained_on.pairs.users)
        examples = np.random.default_rng(0).permutation(trained)[:_EXAMPLE_USERS]
        prior = self._prior(users, self._ratings_of(examples, trained_on))
        codes, rows = self._solve(self._ratings_of(new.pairs.users, new), prior)
        known, before = self._solve(self._ratings_of(codes, trained_on), prior)

        users = _grown(users, int(codes.max()) + 2)
        is_known = np.isin(codes, known)
        rows[is_known] += _rows(users, known) - before
        users.vectors[codes], users.biases[codes] = rows[:, :-1], rows[:, -1]
        if users.variances is not None:
            users.variances[codes[~is_known]] = np.median(users.variances[examples], axis=0)
        return users

    def _ratings_of(self, users: Codes, ratings: Ratings) -> Ratings:
        """Held to the scale, as they were in training, or one wild rating would outweigh all."""
        theirs = ratings.take(np.isin(ratings.pairs.users, users))
        return replace(theirs, values=theirs.values.clip(*self.scale))

    def _prior(self, users: Embedding, sample: Ratings) -> _Prior:
        examples, counts, starts = self._starting_rows(sample)
        rests = _rows(users, examples) - starts
        # Busy users' vectors are the least shrunk, so they show the prior's true spread best.
        shares = np.sqrt(counts) / np.sqrt(counts).sum()
        centre = shares @ rests
        root: Any = np.linalg.qr((rests - centre) * np.sqrt(shares)[:, None], mode="r")
        error = float(np.mean((self.predict(sample.pairs) - sample.values) ** 2))
        return _Prior(centre, root, (float(sample.values.var()) + error) / 2 or 1.0)

    def _solve(self, ratings: Ratings, prior: _Prior) -> tuple[Codes, Doubles]:
        """The users, and the row that each would get from these ratings alone."""
        codes, _, rows = self._starting_rows(ratings)
        starts, positions = group_by(ratings.pairs.users, int(codes.max(initial=0)) + 1)
        columns = known_or_last(ratings.pairs.items, len(self.items))
        offsets = self.items.biases[columns] + self.times.total(ratings.pairs)
        for row, code in zip(rows, codes, strict=True):
            at = positions[starts[code] : starts[code + 1]]
            design = np.column_stack([self.items.vectors[columns[at]], np.ones(len(at))])
            row += prior.centre
            scores = design @ row + offsets[at]
            weights = self._regress(design @ prior.root.T, scores, ratings.values[at], prior.noise)
            row += weights @ prior.root
        return codes, rows

    def _starting_rows(self, ratings: Ratings) -> tuple[Codes, NDArray[np.intp], Doubles]:
        """(users, their numbers of ratings, their sums over x and y with a bias of zero)."""
        pairs, items, link = ratings.pairs, self.items, self.link
        codes, rows, counts = np.unique(pairs.users, return_inverse=True, return_counts=True)
        columns, norms = known_or_last(pairs.items, len(items)), counts[rows] ** -0.5

        def sums(weights: NDArray[np.floating[Any]], table: Floats) -> Doubles:
            return np.asarray(
                csr_array((weights, (rows, columns)), shape=(len(codes), len(items))) @ table
            )

        starts = np.zeros((len(codes), items.vectors.shape[1] + 1))
        if items.looked is not None:
            starts[:, :-1] += sums(norms, items.looked)
        if items.rated is not None and isinstance(link, Link):
            residuals = (ratings.values - link.offset) / link.slope - items.biases[columns]
            residuals -= (np.bincount(rows, residuals) / (counts + _BIAS_SHRINKAGE))[rows]
            starts[:, :-1] += sums(norms * residuals, items.rated)
        return codes, counts, starts

    def _regress(self, design: Doubles, base: Doubles, values: Floats, noise: float) -> Doubles:
        """Gauss-Newton through the link, for `base + design @ weights` with N(0, 1) weights."""
        link, (n_ratings, n_weights) = self.link, design.shape
        weights = np.zeros(n_weights)
        for _ in range(1 if isinstance(link, Link) else _NEWTON_STEPS):
            scores = (base + design @ weights).astype(np.float32)
            slopes = link(scores + 0.5, None) - link(scores - 0.5, None)
            linear = design * slopes[:, None]
            targets = values - link(scores, None) + linear @ weights
            if n_ratings < n_weights:
                weights = linear.T @ np.linalg.solve(
                    linear @ linear.T + noise * np.eye(n_ratings), targets
                )
            else:
                weights = np.linalg.solve(
                    linear.T @ linear + noise * np.eye(n_weights), linear.T @ targets
                )
        return weights


def _rows(users: Embedding, codes: Codes) -> Floats:
    return np.column_stack([users.vectors[codes], users.biases[codes]])


def _grown(table: Embedding, n_rows: int) -> Embedding:
    rows = rows_to_grow(len(table), n_rows)
    return replace(
        table, **{name: part[rows] for name, part in vars(table).items() if part is not None}
    )
