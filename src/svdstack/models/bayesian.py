"""Bayesian SVD++: the estimator and its Gibbs sampler."""

from __future__ import annotations

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from svdstack.arrays import Codes, Floats, Indices, Offsets
from svdstack.data.interactions import Dataset, summarise
from svdstack.data.sparse_rows import group_by
from svdstack.kernels.gibbs import RowRegressions, add_effects, solve_rows, weighted_sums
from svdstack.kernels.linear_algebra import row_products
from svdstack.kernels.sorting import count_codes
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import LANES, aligned_zeros, padded, width_of
from svdstack.models.bayesian_distributions import (
    RELAXATION,
    Gaussian,
    NoiseWeights,
    OrderedProbit,
    Prior,
    normals,
    prior_features,
)
from svdstack.models.estimator import RatingEstimator, Trainer
from svdstack.models.parameters import Count, with_settings
from svdstack.models.svd.factors import Embedding, Factors
from svdstack.models.svd.time_effects import Term, TimeEffects, time_terms

MAX_PROBIT_LEVELS = 32
_SPARSE_BELOW = 20  # ratings for each user and item
_SWEEPS_PER_NOISE_DRAW = 3  # the noise weights settle much sooner than the vectors do


@with_settings
class BayesianSVDPlusPlus(RatingEstimator):
    """SVD++ with implicit feedback on both sides, by Gibbs sampling. It learns its own penalties.

        r_ui ~ N(b_u + b_i + p_u·q_i + time effects, 1 / (α a_u a_i))
        (p_u, b_u) ~ N(m + |N(u)|^-½ Σ y_j + Σ x_uf w_f, Λ⁻¹), and likewise for items

    The prediction is the posterior mean. N(u) is the set of items that u has rated or has in
    `history`, and the x_uf are side features. Times and side features are used if the data has
    them.

    Source: after Salakhutdinov and Mnih, 2008, "Bayesian probabilistic matrix factorization using
    Markov chain Monte Carlo", with the implicit factors of Koren, 2008.

    Settings:
        n_factors: The length of the vectors. None is 31, or 15 on sparse data, where more only
            slow the chain down. A row also holds its bias, so one less than a multiple of 16
            wastes no space.
        n_epochs: The number of Gibbs sweeps.
        burn_in: The share of the sweeps that is discarded at the start.
        max_draws: How many draws are kept for prediction. It bounds the model's size.
        ordered_probit: Treat the ratings as ordered levels, and not as numbers with normal
            noise.
        implicit: Include the sum over N(u) in the prior, and its counterpart for items.
        noise_weights: Learn a_u and a_i, which say how noisy each user's and item's ratings are.
        times: Learn time effects, if the rows have times.
    """

    n_factors: Annotated[int, Field(ge=1, le=255)] | None = None
    n_epochs: Count = 120
    burn_in: Annotated[float, Field(ge=0, lt=1)] = 0.15
    max_draws: Annotated[int, Field(ge=1, le=256)] = 16
    ordered_probit: bool = False
    implicit: bool = True
    noise_weights: bool = True
    times: bool = True

    version: ClassVar[int] = 3
    reads_history: ClassVar[bool] = True
    reads_side_features: ClassVar[bool] = True

    @property
    def purpose(self) -> str:  # type: ignore[override]
        if self.ordered_probit:
            return "The Bayesian model for ratings on a few levels, and for yes or no."
        return "SVD++ by Gibbs sampling, with times and side tables: usually the best alone."

    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer:
        n_factors = self.n_factors or (15 if data.derived(_is_sparse) else 31)
        return GibbsSampler(self, n_factors, self._warm_up(), data, rng)

    def _warm_up(self) -> int:
        return int(self.n_epochs * self.burn_in)

    def why_not(self, data: Dataset) -> str | None:
        if not self.ordered_probit:
            return None
        n_levels = data.derived(_count_levels)
        if 2 <= n_levels <= MAX_PROBIT_LEVELS:
            return None
        return (
            f"ordered probit needs 2 to {MAX_PROBIT_LEVELS} rating levels, and there are {n_levels}"
        )

    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        floats = (4 * min(self.max_draws, self.n_epochs) + 12) * padded((self.n_factors or 31) + 1)
        return 130 * n_ratings + 4 * floats * (n_users + n_items)


class GibbsSampler:
    """The trainer. A sweep draws the users, the items, their priors, the noise and time effects."""

    def __init__(
        self,
        settings: BayesianSVDPlusPlus,
        n_factors: int,
        burn_in: int,
        data: Dataset,
        rng: np.random.Generator,
    ) -> None:
        self.settings, self.rng, self.sweep = settings, rng, 0
        self.scale = data.derived(summarise).scale
        self.users = _SideSampler(settings, n_factors, data, rng)
        self.items = _SideSampler(settings, n_factors, data.transposed(), rng)
        self.likelihood = OrderedProbit(data) if settings.ordered_probit else Gaussian(data)
        self.terms = [
            _TimeTermSampler(*located) for located in data.derived(time_terms) if settings.times
        ]
        self.time_scores = np.zeros(len(data.ratings), np.float32)
        self._update_weights()
        self.burn_in, self.n_kept = burn_in, settings.n_epochs - burn_in
        self.sweeps = np.zeros(min(settings.max_draws, self.n_kept), np.float32)
        """How many sweeps each draw has so far."""
        self.draws = self._new_draws(len(self.sweeps))

    def advance(self, threads: Threads) -> None:
        users, items, likelihood = self.users, self.items, self.likelihood
        targets = likelihood.targets - self.time_scores if self.terms else likelihood.targets
        drawn = []
        for side, other in ((users, items), (items, users)):
            side.draw(other, targets, likelihood.precision, threads)
            drawn.append((side, side.prior.draw_randoms()))

        def finish(thread: int, n_threads: int) -> Floats:
            for side, randoms in drawn[thread::n_threads]:
                side.prior.update(side.vectors, randoms)
            u, i = (np.array_split(side.codes, n_threads)[thread] for side in (users, items))
            scores = row_products(users.vectors, u, items.design, i)
            add_effects(scores, items.biases, i, None)
            return scores

        scores = np.concatenate(threads.share(finish))
        likelihood.update(
            scores + self.time_scores if self.terms else scores, self.weights, self.rng
        )
        if self.terms:
            targets = likelihood.targets - scores
            residuals = targets - self.time_scores
            for term in self.terms:
                term.draw(residuals, np.float32(likelihood.precision), self.rng)
            self.time_scores = targets - residuals
        if self.settings.noise_weights and self.sweep % _SWEEPS_PER_NOISE_DRAW == 1:
            errors = likelihood.targets - scores - self.time_scores
            squares = likelihood.precision * np.square(errors)
            users.noise.update(squares, items.noise.of_ratings, self.rng)
            items.noise.update(squares, users.noise.of_ratings, self.rng)
            self._update_weights()

        if self.sweep >= self.burn_in:
            self._keep((self.sweep - self.burn_in) * len(self.sweeps) // self.n_kept)
        self.sweep += 1

    def snapshot(self) -> Factors:
        if not self.sweeps.any():  # still burning in, so there is only the present sweep to show
            draws = self._new_draws(1)
            for side in draws:
                side.add(0, self.settings.ordered_probit)
            return self._fitted(draws, np.ones(1, np.float32), [term.means for term in self.terms])
        return self._fitted(
            self.draws, self.sweeps, [term.total / self.sweeps.sum() for term in self.terms]
        )

    def _new_draws(self, count: int) -> tuple[_KeptDraws, _KeptDraws]:
        """Only the real items' y are kept, to fold users in. In a dual those are `self.users`."""
        implicit, dual = self.settings.implicit, self.settings.dual
        users = _KeptDraws(self.users, self.items, count, implicit and dual)
        return users, _KeptDraws(self.items, self.users, count, implicit and not dual)

    def _update_weights(self) -> None:
        """Recompute each rating's weight a_u a_i."""
        self.weights = self.users.noise.of_ratings * self.items.noise.of_ratings
        for term in self.terms:
            term.set_weights(self.weights)

    def _keep(self, draw: int) -> None:
        self.sweeps[draw] += 1
        self.likelihood.keep()
        for side in self.draws:
            side.add(draw, self.settings.ordered_probit)
        for term in self.terms:
            term.total += term.means

    def _fitted(
        self, draws: tuple[_KeptDraws, _KeptDraws], sweeps: Floats, effects: list[Floats]
    ) -> Factors:
        time_variance = sum(term.score_variance for term in self.terms) / 2
        users, items = (side.embedding(sweeps, time_variance) for side in draws)
        times = TimeEffects(tuple(term.term for term in self.terms), tuple(effects))
        return Factors(self.scale, users, items, self.likelihood.link(), times)


class _SideSampler:
    """The present draw of the users, or on transposed data of the items.

    A vector holds the factors and then the bias.
    """

    def __init__(
        self, settings: BayesianSVDPlusPlus, n_factors: int, data: Dataset, rng: np.random.Generator
    ) -> None:
        self.k, self.rng, self.codes = n_factors, rng, data.ratings.pairs.users
        self.rows = data.derived(ratings_by_user)
        # Start near where the factors' spread will settle: from a small one it grows very slowly.
        spread = 0.45 * self.k**-0.25 * (1.15 if settings.ordered_probit else 1)
        self.prior = Prior(
            data.derived(prior_features, bool(settings.implicit)), self.k + 1, spread, rng
        )
        self.noise = NoiseWeights(self.codes, data.n_users + 1)
        self.vectors, self.means, self.design = (
            aligned_zeros(data.n_users + 1, padded(self.k + 1)) for _ in range(3)
        )
        self.vectors[:, : self.k] = rng.normal(0, spread, (len(self.vectors), self.k))
        self._split_vectors()

    def draw(
        self, other: _SideSampler, targets: Floats, precision: float, threads: Threads
    ) -> None:
        """Redraw every vector from its posterior given the other side, with over-relaxation."""
        prior = self.prior.padded(self.prior.precision)
        np.matmul(self.prior.means, prior, out=self.means)
        self.deviations = normals(self.rng, self.means.shape)
        own_weights = np.float32(precision) * self.noise.values
        roots = np.sqrt(other.noise.values)
        data = RowRegressions(*self.rows, targets, other.design, other.biases, roots, own_weights)
        threads.share(
            solve_rows, width_of(prior), self.k + 1, data, prior, self.means, self.deviations
        )
        self.vectors -= self.means
        self.vectors *= -RELAXATION
        self.vectors += self.means + np.float32(np.sqrt(1 - RELAXATION**2)) * self.deviations
        self._split_vectors()

    def score_variances(self, other: _SideSampler) -> Floats:
        """The variance that each row's own uncertainty adds to a typical score."""
        shares = other.noise.half_counts.astype(np.float32) * np.float32(2 / len(self.codes))
        moments = other.design.T @ (shares[:, None] * other.design)
        return np.asarray(np.einsum("nk,nk->n", self.deviations @ moments, self.deviations))

    def _split_vectors(self) -> None:
        """Split the vectors into what the other side regresses on: biases, and a design matrix."""
        self.biases = self.vectors[:, self.k].copy()
        self.design[:] = self.vectors
        self.design[:, self.k] = 1


class _TimeTermSampler:
    """The present draw of a time term's effects, whose prior is N(0, 1 / precision)."""

    def __init__(self, term: Term, at: Codes, weights: Floats) -> None:
        self.term, self.at, self.weights, self.precision = term, at, weights, 50.0
        self.values, self.means, self.total = np.zeros((3, len(term)), np.float32)

    def set_weights(self, precisions: Floats) -> None:
        """Set each rating's noise precision, up to the factor that `draw` is given."""
        self.weighted = precisions * self.weights
        self.data_precisions = weighted_sums(self.at, self.weighted, self.weights, len(self.term))

    def draw(self, residuals: Floats, factor: np.float32, rng: np.random.Generator) -> None:
        """Redraw the effects, and update `residuals` in place."""
        data_precisions = factor * self.data_precisions
        sums = factor * weighted_sums(self.at, self.weighted, residuals, len(self.term))
        sums += data_precisions * self.values
        variances = np.reciprocal(data_precisions + np.float32(self.precision))
        old, self.means = self.values, sums * variances
        self.values = self.means + np.sqrt(variances, dtype=np.float32) * normals(rng, old.shape)
        self.score_variance = float(variances @ data_precisions / data_precisions.sum())
        # MacKay's fixed point. Most effects have a rating or two, so a Gibbs draw mixes slowly.
        wanted = (1 + data_precisions @ variances) / (0.01 + self.means @ self.means)
        self.precision = float(np.sqrt(self.precision * wanted))
        add_effects(residuals, old - self.values, self.at, self.weights)


class _KeptDraws:
    """One side's kept draws. Each is the average of a run of consecutive sweeps.

    Factors can be averaged only over a short run, because the chain slowly rotates them.
    """

    def __init__(self, side: _SideSampler, other: _SideSampler, n_draws: int, keep_y: bool) -> None:
        self.side, self.other = side, other
        self.vectors = np.zeros((n_draws, len(side.vectors), side.k), np.float32)
        self.looked = np.zeros(self.vectors.shape, np.float32) if keep_y else None
        self.biases = np.zeros(len(side.vectors))
        self.variances = np.zeros((len(side.vectors), 2))

    def add(self, draw: int, with_variances: bool) -> None:
        side, k = self.side, self.side.k
        self.vectors[draw] += side.means[:, :k]
        self.biases += side.means[:, k]
        if self.looked is not None:
            self.looked[draw] += self.other.prior.implicit_weights[:, :k]
        if with_variances:
            self.variances += np.column_stack(
                [side.noise.variances, side.score_variances(self.other)]
            )

    def embedding(self, sweeps: Floats, time_variance: float) -> Embedding:
        """The draws side by side, scaled so that one inner product averages their predictions."""
        sweeps = sweeps[sweeps > 0]
        scales = 1 / np.sqrt(sweeps * sweeps.sum())

        def joined(draws: Floats) -> Floats:
            _, n_rows, k = draws.shape
            table = np.zeros((n_rows, -(-len(sweeps) * k // LANES) * LANES), np.float32)
            for n, scale in enumerate(scales):
                np.multiply(draws[n], scale, out=table[:, n * k : (n + 1) * k])
            return table

        variances = (self.variances / sweeps.sum() + [0, time_variance]).astype(np.float32)
        return Embedding(
            joined(self.vectors),
            (self.biases / sweeps.sum()).astype(np.float32),
            looked=None if self.looked is None else joined(self.looked),
            variances=variances if self.variances.any() else None,
        )


def ratings_by_user(data: Dataset) -> tuple[Offsets, Indices, Indices]:
    """Where each user's ratings start, their rows and their items. A last user has none."""
    starts, rows = group_by(data.ratings.pairs.users, data.n_users + 1)
    return starts, rows, data.ratings.pairs.items[rows].view(np.uint32)


def _is_sparse(data: Dataset) -> bool:
    pairs = data.part_of or data.ratings.pairs
    counts = count_codes(pairs.users, data.n_users), count_codes(pairs.items, data.n_items)
    return bool(len(pairs) < _SPARSE_BELOW * sum(map(np.count_nonzero, counts)))


def _count_levels(data: Dataset) -> int:
    return len(np.unique(data.ratings.values))
