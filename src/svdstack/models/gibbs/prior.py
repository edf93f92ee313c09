"""The learnt prior of one side's vectors: normal, around a linear function of their features.

The features are the implicit set N(u), how large it is, and any side features.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh
from scipy.sparse import csr_array, hstack

from svdstack.features.ids import Codes
from svdstack.features.ratings import Dataset, Floats
from svdstack.models.gibbs.randoms import normals
from svdstack.models.kernels.gibbs import draw_feature_weights
from svdstack.models.kernels.sorting import Offsets
from svdstack.models.kernels.vectors import aligned_zeros, padded, width_of
from svdstack.models.sparse import implicit_matrix, user_rows

Doubles = NDArray[np.float64]

RELAXATION = 0.6
"""Adler's over-relaxation: a draw lands across the mean from the last, so chains move faster."""


class Design(NamedTuple):
    """A side's features. The first `n_implicit` are N(u), and `groups` sorts the others."""

    rated: Offsets
    unrated: Offsets
    unrated_rows: csr_array
    unseen: Offsets
    to_typical: Floats
    """Added to the rows with an empty N(u): no rated row is like them, so they get the average."""
    columns: tuple[Offsets, Codes, Floats]
    """The rated rows' features, by column. The other rows say nothing about the weights."""
    squares: Floats
    n_implicit: int
    groups: Codes


def build_design(data: Dataset, implicit: bool) -> Design:
    rated = np.diff(data.derived(user_rows).starts) > 0
    looked = data.derived(implicit_matrix)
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
    matrix = hstack([block.astype(np.float32) for block in blocks], format="csr")
    by_column = matrix[rated].tocsc()
    n_own = blocks[0].shape[1] + blocks[1].shape[1]
    to_typical = (by_column.sum(axis=0) / rated.sum() - matrix[[-1]].toarray()[0]).astype(
        np.float32
    )
    to_typical[n_own:] = 0
    return Design(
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


class Luck(NamedTuple):
    """The random numbers of one update. With those drawn first, any thread can make it."""

    jumps: Floats
    gammas: Doubles
    root: Doubles
    implicit_root: Doubles


class Prior:
    def __init__(self, design: Design, size: int, spread: float, rng: np.random.Generator) -> None:
        self.design, self.size, self.rng = design, size, rng
        self.weights = aligned_zeros(len(design.squares), padded(size))
        self.means = aligned_zeros(len(design.rated) + len(design.unrated), padded(size))
        self.precision = np.diag(np.append(np.full(size - 1, spread), 0.3) ** -2)
        self.implicit_precision = self.precision / 0.6**2
        self.group_precisions = np.ones(design.groups.max() + 1)
        """Of each group's weights, as a multiple of `precision`."""
        self.used = np.flatnonzero(design.squares[: design.n_implicit])

    @property
    def implicit_weights(self) -> Floats:
        return self.weights[: self.design.n_implicit]

    def luck(self) -> Luck:
        design = self.design
        return Luck(
            normals(self.rng, self.weights.shape),
            self.rng.gamma(1 + np.bincount(design.groups) * self.size / 2),
            self._bartlett_root(len(design.rated) + len(design.groups)),
            self._bartlett_root(len(self.used)),
        )

    def update(self, vectors: Floats, luck: Luck) -> None:
        design = self.design
        vectors = vectors.take(design.rated, axis=0)
        residuals = self._draw_weights(vectors - self.means.take(design.rated, axis=0), luck.jumps)
        self.means[design.rated] = vectors - residuals
        self.means[design.unrated] = design.unrated_rows @ self.weights
        self.means[design.unseen] += design.to_typical @ self.weights

        others = self.weights[design.n_implicit :, : self.size]
        squares = np.bincount(design.groups, ((others @ self.precision) * others).sum(axis=1))
        self.group_precisions = luck.gammas / (0.1 + squares / 2)
        scaled = others * np.sqrt(self.group_precisions[design.groups, None], dtype=np.float32)
        self.precision = _wishart(np.vstack([residuals[:, : self.size], scaled]), luck.root)
        self.implicit_precision = _wishart(self.weights[self.used, : self.size], luck.implicit_root)

    def _draw_weights(self, residuals: Floats, jumps: Floats) -> Floats:
        design, size = self.design, self.size
        # In this basis both precisions are diagonal, which makes a feature's draw O(k).
        ratios, basis = eigh(self.implicit_precision, self.precision)
        into, back = self.padded(self.precision @ basis), self.padded(basis.T)
        variances = np.ones_like(self.weights)
        variances[: design.n_implicit, :size] = ratios
        variances[design.n_implicit :] = self.group_precisions[design.groups, None]
        variances = 1 / (variances + design.squares[:, None])
        jumps *= np.sqrt(variances * np.float32(1 - RELAXATION**2)) * (design.squares[:, None] > 0)
        weights = np.matmul(self.weights, into, out=aligned_zeros(*self.weights.shape))
        residuals = np.matmul(residuals, into, out=aligned_zeros(*residuals.shape))
        draw_feature_weights(
            width_of(weights),
            design.columns,
            design.squares,
            variances,
            jumps,
            np.float32(RELAXATION),
            weights,
            residuals,
        )
        self.weights = weights @ back
        return residuals @ back

    def _bartlett_root(self, n_rows: int) -> Doubles:
        root = np.tril(self.rng.standard_normal((self.size, self.size)), -1)
        root += np.diag(np.sqrt(self.rng.chisquare(n_rows + self.size - np.arange(self.size))))
        return root

    def padded(self, matrix: Doubles) -> Floats:
        out = aligned_zeros(padded(self.size), padded(self.size))
        out[: self.size, : self.size] = matrix
        return out


def _wishart(rows: Floats, root: Doubles) -> Doubles:
    """A draw of these rows' precision, from the root of a standard Wishart draw."""
    scatter = (rows.T @ rows).astype(np.float64) + np.eye(len(root))
    root = np.linalg.solve(np.linalg.cholesky(scatter).T, root)
    return root @ root.T
