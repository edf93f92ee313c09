"""How ratings arise from scores: normal noise, or normal noise cut into ordered levels."""

import numpy as np
from scipy.special import gammaln, ndtr, ndtri

from svdstack.features.ids import Codes
from svdstack.features.ratings import Dataset, Floats, summarise
from svdstack.models.gibbs.randoms import bits, exponentials
from svdstack.models.kernels.gibbs import slice_latents, weighted_sums
from svdstack.models.trained.links import Link, OrderedLink

_SHAPES = np.geomspace(4, 500, 30)  # below 4, a few very steady users would outweigh the rest
_ROWS_FOR_CUTS = 10_000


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

        def evidence(at: int) -> float:
            return float(
                self._constants[at]
                - (_SHAPES[at] + self.half_counts) @ np.log(_SHAPES[at] + halves)
            )

        # A Metropolis step on the shape, with the weights integrated out.
        step = self._at + rng.choice((-1, 1))
        if 0 <= step < len(_SHAPES) and evidence(step) - evidence(self._at) > -rng.exponential():
            self._at = step
        shapes, rates = _SHAPES[self._at] + self.half_counts, _SHAPES[self._at] + halves
        self.values = (rng.gamma(shapes) / rates).astype(np.float32)
        self.of_ratings = self.values.take(self.codes)
        self.variances = (rates / (shapes - 0.5)).astype(np.float32)


class Gaussian:
    """The standardised rating is the score plus noise, whose precision is learnt."""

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
    """The rating says between which two cuts a latent target fell: the score plus unit noise."""

    precision = 1.0

    def __init__(self, data: Dataset) -> None:
        self.levels, codes, counts = np.unique(
            data.ratings.values, return_inverse=True, return_counts=True
        )
        self.codes, shares = codes.astype(np.int32), counts / counts.sum()
        spread = 1.4  # of scores plus noise, at a typical fit
        self.bounds = np.concatenate([[-1e3], spread * ndtri(shares.cumsum()[:-1]), [1e3]])
        self.targets = (spread * ndtri(shares.cumsum() - shares / 2)).astype(np.float32)[codes]
        self._kept: list[np.ndarray] = []

    def update(self, scores: Floats, weights: Floats, rng: np.random.Generator) -> None:
        rows = (
            rng.integers(len(scores), size=_ROWS_FOR_CUTS)
            if len(scores) > _ROWS_FOR_CUTS
            else slice(None)
        )
        self._move_cuts(scores[rows], np.sqrt(weights[rows]), self.codes[rows])
        randoms = exponentials(rng, len(scores)), bits(rng, len(scores))
        slice_latents(
            self.targets, scores, weights, self.codes, self.bounds.astype(np.float32), *randoms
        )

    def keep(self) -> None:
        self._kept.append(self.bounds.copy())

    def link(self) -> OrderedLink:
        return OrderedLink(
            self.levels.astype(np.float64), np.mean(self._kept or [self.bounds], axis=0)[1:-1]
        )

    def _move_cuts(self, scores: Floats, sharpness: Floats, codes: Codes) -> None:
        """A damped scoring step up the likelihood. A Gibbs draw would barely move the cuts."""
        edges = (self.bounds[[codes, codes + 1]] - scores) * sharpness
        chance = np.diff(ndtr(edges), axis=0).clip(min=1e-9)
        below, above = np.exp(-(edges**2) / 2) * sharpness / (np.sqrt(2 * np.pi) * chance)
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
