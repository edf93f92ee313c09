"""A fitted factor model: two tables of vectors and biases, a link, and fold-in of users."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from scipy.special import ndtr

from svdstack.arrays import Codes, Doubles, Floats
from svdstack.data.columns import TIME
from svdstack.data.ids import known_or_last, rows_to_grow
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.sparse_rows import group_by
from svdstack.data.stored import LARGEST_WEIGHT, Sizes, require, shaped, stored, within
from svdstack.ensemble.members import Scorer
from svdstack.kernels.linear_algebra import row_products
from svdstack.kernels.vectors import LANES
from svdstack.models.svd.time_effects import TimeEffects

_EXAMPLE_USERS = 2000  # trained users from whom fold-in estimates its prior
_NEWTON_STEPS = 4
_BIAS_SHRINKAGE = 5


@stored("Factors")
@dataclass(frozen=True, eq=False)
class Factors(Scorer):
    """link(b_u + b_i + z_u·q_i + time effects). Implicit sums are already inside the vectors."""

    users: Embedding
    items: Embedding
    link: Link | OrderedLink
    times: TimeEffects = field(default_factory=TimeEffects)

    def estimate(self, pairs: Pairs) -> Floats:
        return self.link(*self.scores(pairs))

    def scores(self, pairs: Pairs) -> tuple[Floats, Floats | None]:
        """The link's input: the scores, and their variances if it is an ordered probit."""
        users, items = self.users, self.items
        u, i = known_or_last(pairs.users, len(users)), known_or_last(pairs.items, len(items))
        scores = row_products(users.vectors, u, items.vectors, i)
        scores += users.biases[u] + items.biases[i]
        if self.times.terms:
            scores += self.times.total(pairs)
        if users.variances is None or items.variances is None:
            return scores, None
        user_noise, user_variance = users.variances[u].T
        item_noise, item_variance = items.variances[i].T
        return scores, user_noise * item_noise + (user_variance + item_variance)

    @property
    def columns_read(self) -> frozenset[str]:
        return frozenset([TIME] if self.times.terms else [])

    def similar(self, item: int) -> Floats:
        """A cosine of the factors, shrunk for short vectors, which come from few ratings."""
        vectors = self.items.vectors[:-1]
        lengths = np.linalg.norm(vectors, axis=1)
        own = self.items.vectors[min(item, len(vectors))]
        return np.asarray(vectors @ own / (lengths + 0.5 * np.median(lengths) + 1e-9))

    def factors(self, users: Codes, items: Codes) -> tuple[Floats, Floats]:
        """A linear link is multiplied into the tables, with its offset in the items' biases."""
        link = self.link if isinstance(self.link, Link) else Link(0.0, 1.0)

        def table(side: Embedding, codes: Codes, offset: float) -> Floats:
            rows = known_or_last(codes, len(side))
            columns = offset + link.slope * side.biases[rows], link.slope**0.5 * side.vectors[rows]
            return np.column_stack(columns)

        return table(self.users, users, 0.0), table(self.items, items, link.offset)

    def transposed(self) -> Self:
        """The users' x and y are dropped, since fold-in needs only the items'."""
        users = replace(self.items, looked=None, rated=None)
        return replace(self, users=users, items=self.users, times=self.times.transposed())

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        return replace(self, users=_FoldIn(self).users_with(new, trained_on))

    def check(self, sizes: Sizes) -> None:
        users, items = self.users, self.items
        require(users.vectors.shape[1] == items.vectors.shape[1], "the factors differ in width")
        sizes.check_tables("factors", len(users), len(items))


@stored("Table")
@dataclass(frozen=True, eq=False)
class Embedding:
    """One row for each user (or item), and a last one for all that are unknown."""

    vectors: Floats
    biases: Floats
    looked: Floats | None = None
    """The implicit factors y: what this item adds to the vector of a user who has seen it."""
    rated: Floats | None = None
    """Asymmetric-SVD's x: what it adds for each unit of the user's residual rating."""
    variances: Floats | None = None
    """Ordered probit: this row's factor in the noise variance, and its own score variance."""

    def __len__(self) -> int:
        return len(self.biases)

    def check(self, sizes: Sizes) -> None:
        width = self.vectors.shape[-1]
        require(self.vectors.dtype == np.float32 and not width % LANES, "the factors are not lines")
        shaped("the factors", (len(self), width), self.vectors, self.looked, self.rated)
        shaped("the biases", (len(self),), self.biases)
        shaped("the variances", (len(self), 2), self.variances)
        weights = self.vectors, self.biases, self.looked, self.rated
        within("the factors", -LARGEST_WEIGHT, LARGEST_WEIGHT, *weights)
        within("the variances", 0, np.inf, self.variances)


@stored("Link")
@dataclass(frozen=True, eq=False)
class Link:
    """From a score to a rating: `offset + slope × score`."""

    offset: float
    slope: float

    def __call__(self, scores: Floats, variances: Floats | None) -> Floats:
        return np.float32(self.offset) + np.float32(self.slope) * scores

    def check(self, sizes: Sizes) -> None:
        require(self.slope > 0, "a link does not rise")


@stored("OrderedLink")
@dataclass(frozen=True, eq=False)
class OrderedLink:
    """The expected level, when a score plus normal noise falls between the cuts."""

    levels: NDArray[np.float64]
    cuts: NDArray[np.float64]

    def __call__(self, scores: Floats, variances: Floats | None) -> Floats:
        spread = np.float32(1) if variances is None else np.sqrt(variances)
        ratings = np.full(scores.shape, self.levels[0], np.float32)
        for step, cut in zip(np.diff(self.levels), self.cuts, strict=True):
            ratings += np.float32(step) * ndtr((scores - np.float32(cut)) / spread)
        return ratings

    def check(self, sizes: Sizes) -> None:
        shaped("the levels", (len(self.cuts) + 1,), self.levels)
        shaped("the cuts", (len(self.cuts),), self.cuts)
        for steps in (self.levels, self.cuts):
            within("the steps between levels", 0, np.inf, np.diff(steps))


@dataclass(frozen=True)
class _FoldIn:
    """Solves for users' rows from their ratings, with the rest of the model held fixed.

    A row is a user's vector and then their bias. It is their sums over x and y, plus a remainder
    that is found by Bayesian linear regression on the vectors of their rated items.
    """

    model: Factors

    def users_with(self, new: Ratings, trained_on: Ratings) -> Embedding:
        """The users' table, with those in `new` having these ratings in place of their old ones.

        A known user's trained row moves by the difference between the two solutions.
        """
        users, trained = self.model.users, np.unique(trained_on.pairs.users)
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
        """Clipped to the training scale, so that one outlier cannot outweigh the others."""
        theirs = ratings.take(np.isin(ratings.pairs.users, users))
        return replace(theirs, values=theirs.values.clip(*self.model.scale))

    def _prior(self, users: Embedding, sample: Ratings) -> _FoldInPrior:
        """Estimate the distribution of the remainder from a sample of trained users."""
        examples, counts, starts = self._starting_rows(sample)
        remainders = _rows(users, examples) - starts
        # The vectors of users with many ratings are the least shrunk, so they get more weight.
        shares = np.sqrt(counts) / np.sqrt(counts).sum()
        centre = shares @ remainders
        root = np.linalg.qr((remainders - centre) * np.sqrt(shares)[:, None], mode="r")
        error = float(np.mean((self.model.predict(sample.pairs) - sample.values) ** 2))
        return _FoldInPrior(
            centre, np.asarray(root), (float(sample.values.var()) + error) / 2 or 1.0
        )

    def _solve(self, ratings: Ratings, prior: _FoldInPrior) -> tuple[Codes, Doubles]:
        """The users, and the row that each would get from these ratings alone."""
        model, (codes, _, rows) = self.model, self._starting_rows(ratings)
        starts, positions = group_by(ratings.pairs.users, int(codes.max(initial=0)) + 1)
        columns = known_or_last(ratings.pairs.items, len(model.items))
        offsets = model.items.biases[columns] + model.times.total(ratings.pairs)
        for row, code in zip(rows, codes, strict=True):
            at = positions[starts[code] : starts[code + 1]]
            design = np.column_stack([model.items.vectors[columns[at]], np.ones(len(at))])
            row += prior.centre
            scores = design @ row + offsets[at]
            weights = self._regress(design @ prior.root.T, scores, ratings.values[at], prior.noise)
            row += weights @ prior.root
        return codes, rows

    def _starting_rows(self, ratings: Ratings) -> tuple[Codes, NDArray[np.intp], Doubles]:
        """The users, their numbers of ratings, and their sums over x and y with a bias of 0."""
        pairs, items, link = ratings.pairs, self.model.items, self.model.link
        codes, rows, counts = np.unique(pairs.users, return_inverse=True, return_counts=True)
        columns, norms = known_or_last(pairs.items, len(items)), counts[rows] ** -0.5

        def sums(weights: NDArray[np.floating], table: Floats) -> Doubles:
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
        link, (n_ratings, n_weights) = self.model.link, design.shape
        weights = np.zeros(n_weights)
        for _ in range(1 if isinstance(link, Link) else _NEWTON_STEPS):
            scores = (base + design @ weights).astype(np.float32)
            slopes = link(scores + 0.5, None) - link(scores - 0.5, None)
            linear = design * slopes[:, None]
            targets = values - link(scores, None) + linear @ weights
            if n_ratings < n_weights:
                gram = linear @ linear.T + noise * np.eye(n_ratings)
                weights = linear.T @ np.linalg.solve(gram, targets)
            else:
                gram = linear.T @ linear + noise * np.eye(n_weights)
                weights = np.linalg.solve(gram, linear.T @ targets)
        return weights


class _FoldInPrior(NamedTuple):
    """A row's remainder is N(centre, rootᵀ root), and a rating's noise has the variance `noise`."""

    centre: Doubles
    root: Doubles
    noise: float


def _rows(users: Embedding, codes: Codes) -> Floats:
    return np.column_stack([users.vectors[codes], users.biases[codes]])


def _grown(table: Embedding, n_rows: int) -> Embedding:
    rows = rows_to_grow(len(table), n_rows)
    return replace(
        table, **{name: part[rows] for name, part in vars(table).items() if part is not None}
    )
