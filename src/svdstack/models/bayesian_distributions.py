"""The likelihoods and the priors of the Bayesian models, and drawing from them.

Random numbers are looked up in tables of 65,536 quantiles. That is several times faster than
NumPy's samplers, which would take most of the time on sparse data. The tails stop at 4.3 standard
deviations, which does not change a posterior mean.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.sparse import csr_array, hstack
from scipy.special import gammaln, ndtr, ndtri

from svdstack.arrays import Codes, Doubles, Floats, Offsets, Sparse
from svdstack.data.interactions import Dataset, summarise
from svdstack.data.sparse_rows import implicit_sets
from svdstack.features.content import ContentFeatures
from svdstack.features.vectors import principal_axes
from svdstack.kernels.gibbs import draw_feature_weights, look_up, slice_latents, weighted_sums
from svdstack.kernels.sorting import count_codes
from svdstack.kernels.vectors import aligned_zeros, padded, width_of
from svdstack.models.svd.factors import Link, OrderedLink

RELAXATION = 0.6
"""Adler's over-relaxation: a draw lands across the mean from the last, so chains mix faster."""
_SHAPES = np.geomspace(4, 500, 30)  # below 4, a few very consistent users would outweigh the rest
_ROWS_FOR_CUTS = 10_000
_QUANTILES = (np.arange(2**16) + 0.5) / 2**16
_MOST_TERMS, _MOST_COMPONENTS = 2_000, 64
_MOSTLY = 0.9
_NORMALS = ndtri(_QUANTILES).astype(np.float32)
_EXPONENTIALS = -np.log(_QUANTILES).astype(np.float32)


class Gaussian:
    """The likelihood of numbers: a standardised rating is the score plus normal noise."""

    def __init__(self, data: Dataset) -> None:
        summary = data.derived(summarise)
        self.targets = (data.ratings.values - np.float32(summary.mean)) / np.float32(summary.spread)
        self.precision = 2.0
        self._link = Link(summary.mean, summary.spread)

    def update(self, scores: Floats, weights: Floats, rng: np.random.Generator) -> None:
        squares = float(weights @ np.square(self.targets - scores))
        self.precision = rng.gamma(1 + len(scores) / 2) / (1 + squares / 2)

    def keep(self) -> None:
        """Nothing that is sampled here enters a prediction."""

    def link(self) -> Link:
        return self._link


class OrderedProbit:
    """The likelihood of levels: the score plus unit noise fell between the rating's two cuts."""

    precision = 1.0

    def __init__(self, data: Dataset) -> None:
        self.levels, codes, counts = np.unique(
            data.ratings.values, return_inverse=True, return_counts=True
        )
        self.codes, shares = codes.astype(np.int32), counts / counts.sum()
        spread = 1.4  # of scores plus noise, at a typical fit
        self.bounds = np.concatenate([[-1e3], spread * ndtri(shares.cumsum()[:-1]), [1e3]])
        self.targets = (spread * ndtri(shares.cumsum() - shares / 2)).astype(np.float32)[codes]
        self._kept: list[Doubles] = []

    def update(self, scores: Floats, weights: Floats, rng: np.random.Generator) -> None:
        is_large = len(scores) > _ROWS_FOR_CUTS
        rows = rng.integers(len(scores), size=_ROWS_FOR_CUTS) if is_large else slice(None)
        self._move_cuts(scores[rows], np.sqrt(weights[rows]), self.codes[rows])
        randoms = exponentials(rng, len(scores)), random_bits(rng, len(scores))
        slice_latents(
            self.targets, scores, weights, self.codes, self.bounds.astype(np.float32), *randoms
        )

    def keep(self) -> None:
        """Count the present cuts towards their posterior mean."""
        self._kept.append(self.bounds.copy())

    def link(self) -> OrderedLink:
        return OrderedLink(
            self.levels.astype(np.float64), np.mean(self._kept or [self.bounds], axis=0)[1:-1]
        )

    def _move_cuts(self, scores: Floats, root_weights: Floats, codes: Codes) -> None:
        """A damped step of Fisher scoring. A Gibbs draw would barely move the cuts."""
        edges = (self.bounds[[codes, codes + 1]] - scores) * root_weights
        probability = np.diff(ndtr(edges), axis=0).clip(min=1e-9)
        below, above = np.exp(-(edges**2) / 2) * root_weights / (np.sqrt(2 * np.pi) * probability)
        size = len(self.bounds)
        gradient = np.bincount(codes + 1, above, size) - np.bincount(codes, below, size)
        coupling = np.diag(np.bincount(codes, below * above, size - 1), 1)
        curvature = np.diag(
            1 + np.bincount(codes + 1, above**2, size) + np.bincount(codes, below**2, size)
        )
        step = 0.5 * np.linalg.solve(
            (curvature - coupling - coupling.T)[1:-1, 1:-1], gradient[1:-1]
        )
        room = np.diff(self.bounds).clip(max=0.5) / 3  # so that the cuts never cross
        self.bounds[1:-1] += step.clip(-room[:-1], room[1:])


class NoiseWeights:
    """How precise each user's (or item's) ratings are: Gamma(shape, shape), with a learnt shape."""

    def __init__(self, codes: Codes, size: int) -> None:
        self.codes, self.half_counts = codes, np.bincount(codes, minlength=size) / 2
        self.values, self.variances = np.ones((2, size), np.float32)
        self.of_ratings = np.ones(len(codes), np.float32)
        counts, repeats = np.unique(self.half_counts, return_counts=True)
        self._constants = gammaln(_SHAPES[:, None] + counts) @ repeats
        self._constants += size * (_SHAPES * np.log(_SHAPES) - gammaln(_SHAPES))
        self._at = len(_SHAPES) // 5

    def update(self, squares: Floats, other_weights: Floats, rng: np.random.Generator) -> None:
        halves = weighted_sums(self.codes, squares, other_weights, len(self.values)) / 2

        def log_likelihood(at: int) -> float:
            return float(
                self._constants[at]
                - (_SHAPES[at] + self.half_counts) @ np.log(_SHAPES[at] + halves)
            )

        # A Metropolis step on the shape, with the weights integrated out.
        step = self._at + rng.choice((-1, 1))
        if (
            0 <= step < len(_SHAPES)
            and log_likelihood(step) - log_likelihood(self._at) > -rng.exponential()
        ):
            self._at = step
        shapes, rates = _SHAPES[self._at] + self.half_counts, _SHAPES[self._at] + halves
        self.values = (rng.gamma(shapes) / rates).astype(np.float32)
        self.of_ratings = self.values.take(self.codes)
        self.variances = (rates / (shapes - 0.5)).astype(np.float32)


class Prior:
    """The prior of one side's vectors: normal, around a linear function of their features."""

    def __init__(
        self, features: PriorFeatures, size: int, spread: float, rng: np.random.Generator
    ) -> None:
        self.features, self.size, self.rng = features, size, rng
        self.weights = aligned_zeros(len(features.squares), padded(size))
        self.means = aligned_zeros(len(features.rated) + len(features.unrated), padded(size))
        self.precision = np.diag(np.append(np.full(size - 1, spread), 0.3) ** -2)
        self.implicit_precision = self.precision / 0.6**2
        self.group_precisions = np.ones(features.groups.max() + 1)
        """The precision of each group's weights, as a multiple of `precision`."""
        self.used = np.flatnonzero(features.squares[: features.n_implicit])

    @property
    def implicit_weights(self) -> Floats:
        return self.weights[: self.features.n_implicit]

    def draw_randoms(self) -> RandomDraws:
        features = self.features
        return RandomDraws(
            normals(self.rng, self.weights.shape),
            self.rng.gamma(1 + np.bincount(features.groups) * self.size / 2),
            self._bartlett_root(len(features.rated) + len(features.groups)),
            self._bartlett_root(len(self.used)),
        )

    def update(self, vectors: Floats, randoms: RandomDraws) -> None:
        features = self.features
        vectors = vectors.take(features.rated, axis=0)
        residuals = self._draw_weights(
            vectors - self.means.take(features.rated, axis=0), randoms.noises
        )
        self.means[features.rated] = vectors - residuals
        self.means[features.unrated] = features.unrated_rows @ self.weights
        self.means[features.unseen] += features.to_typical @ self.weights

        others = self.weights[features.n_implicit :, : self.size]
        squares = np.bincount(features.groups, ((others @ self.precision) * others).sum(axis=1))
        self.group_precisions = randoms.gammas / (0.1 + squares / 2)
        scaled = others * np.sqrt(self.group_precisions[features.groups, None], dtype=np.float32)
        self.precision = _wishart(np.vstack([residuals[:, : self.size], scaled]), randoms.root)
        self.implicit_precision = _wishart(
            self.weights[self.used, : self.size], randoms.implicit_root
        )

    def _draw_weights(self, residuals: Floats, noises: Floats) -> Floats:
        """Redraw the features' weights, and return the new residuals of the vectors."""
        features, size = self.features, self.size
        # In this basis both precisions are diagonal, which makes a feature's draw O(k).
        ratios, basis = eigh(self.implicit_precision, self.precision)
        into, back = self.padded(self.precision @ basis), self.padded(basis.T)
        variances = np.ones_like(self.weights)
        variances[: features.n_implicit, :size] = ratios
        variances[features.n_implicit :] = self.group_precisions[features.groups, None]
        variances = 1 / (variances + features.squares[:, None])
        noises *= np.sqrt(variances * np.float32(1 - RELAXATION**2)) * (
            features.squares[:, None] > 0
        )
        weights = np.matmul(self.weights, into, out=aligned_zeros(*self.weights.shape))
        residuals = np.matmul(residuals, into, out=aligned_zeros(*residuals.shape))
        draw_feature_weights(
            width_of(weights),
            features.columns,
            features.squares,
            variances,
            noises,
            np.float32(RELAXATION),
            weights,
            residuals,
        )
        self.weights = weights @ back
        return residuals @ back

    def _bartlett_root(self, n_rows: int) -> Doubles:
        """The Cholesky factor of a standard Wishart draw, by Bartlett's decomposition."""
        root = np.tril(self.rng.standard_normal((self.size, self.size)), -1)
        root += np.diag(np.sqrt(self.rng.chisquare(n_rows + self.size - np.arange(self.size))))
        return root

    def padded(self, matrix: Doubles) -> Floats:
        out = aligned_zeros(padded(self.size), padded(self.size))
        out[: self.size, : self.size] = matrix
        return out


class RandomDraws(NamedTuple):
    """The random numbers of one `Prior.update`, drawn beforehand so that any thread can run it."""

    noises: Floats
    gammas: Doubles
    root: Doubles
    implicit_root: Doubles


class PriorFeatures(NamedTuple):
    """The features of one side's prior: N(u), a function of its size, and any side features."""

    rated: Offsets
    unrated: Offsets
    """The rows that have ratings, and those that have none."""
    unrated_rows: csr_array
    unseen: Offsets
    """The rows with an empty N(u)."""
    to_typical: Floats
    """Added to those rows' features to make them the average, since no rated row is like them."""
    columns: Sparse
    """The rated rows' features, by column. The other rows say nothing about the weights."""
    squares: Floats
    """Each column's sum of squares."""
    n_implicit: int
    """The first so many features are the items of N(u)."""
    groups: Codes
    """For each further feature, its group. A group's weights share a precision."""


def prior_features(data: Dataset, implicit: bool) -> PriorFeatures:
    rated = count_codes(data.ratings.pairs.users, data.n_users + 1) > 0
    looked = data.derived(implicit_sets).matrix
    sizes = np.diff(looked.indptr)
    size = np.log(sizes.clip(sizes[rated].min(), sizes[rated].max()))
    size = (size - size[rated].mean()) / (size[rated].std() + 0.1)
    blocks = [
        looked if implicit else looked[:, :0],
        csr_array(np.column_stack([size**0, size, size**2 / 2])),
    ]
    groups = [np.array([0, 1, 1])]
    if (side := data.user_features) is not None:
        blocks.append(csr_array(side.matrix, copy=True))
        blocks[-1].resize(len(rated), side.matrix.shape[1])
        groups.append(2 + side.groups)
        for block in data.derived(_content_blocks):
            blocks.append(block)
            groups.append(np.full(block.shape[1], 1 + np.concatenate(groups).max()))
    matrix = hstack([block.astype(np.float32) for block in blocks], format="csr")
    by_column = matrix[rated].tocsc()
    n_own = blocks[0].shape[1] + blocks[1].shape[1]
    average = by_column.sum(axis=0) / rated.sum()
    to_typical = (average - matrix[[-1]].toarray()[0]).astype(np.float32)
    to_typical[n_own:] = 0
    return PriorFeatures(
        np.flatnonzero(rated),
        np.flatnonzero(~rated),
        matrix[~rated],
        np.flatnonzero(sizes == 0),
        to_typical,
        (by_column.indptr.astype(np.int64), by_column.indices.astype(np.int32), by_column.data),
        (by_column**2).sum(axis=0).astype(np.float32),
        blocks[0].shape[1],
        np.concatenate(groups).astype(np.int32),
    )


def _content_blocks(data: Dataset) -> list[csr_array]:
    """The users' commonest terms, and their vectors' principal components: a group for each."""
    content = ContentFeatures.of(data.user_features, data.n_users + 1)
    counts = np.bincount(content.terms.indices, minlength=content.terms.shape[1])
    commonest = np.sort(np.argsort(-counts, kind="stable")[:_MOST_TERMS])
    # Where nearly all have ratings, so many more weights only slow the chain down.
    n_rated = np.count_nonzero(
        count_codes((data.part_of or data.ratings.pairs).users, data.n_users)
    )
    blocks = [content.terms[:, commonest]] if n_rated <= _MOSTLY * data.n_users else []
    if (vectors := content.vectors).size:
        blocks.append(csr_array(vectors @ principal_axes(vectors, _MOST_COMPONENTS).T))
    return [block for block in blocks if block.nnz]


def _wishart(rows: Floats, root: Doubles) -> Doubles:
    """A draw of these rows' precision, from the root of a standard Wishart draw."""
    scatter = (rows.T @ rows).astype(np.float64) + np.eye(len(root))
    root = np.linalg.solve(np.linalg.cholesky(scatter).T, root)
    return root @ root.T


def random_bits(rng: np.random.Generator, size: int) -> NDArray[np.uint16]:
    return np.asarray(rng.bit_generator.random_raw(-(-size // 4))).view(np.uint16)[:size]


def normals(rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    return look_up(_NORMALS, random_bits(rng, math.prod(shape))).reshape(shape)


def exponentials(rng: np.random.Generator, size: int) -> Floats:
    return look_up(_EXPONENTIALS, random_bits(rng, size))
