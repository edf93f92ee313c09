"""Ridge regression on sparse features, such as tf-idf, and dense ones side by side."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from svdstack.arrays import Floats

_MOST_STEPS = 1_000


class RidgeWeights(NamedTuple):
    """Each has a column for each target."""

    intercepts: Floats
    of_sparse: Floats
    of_dense: Floats

    def predict(self, sparse: csr_array, dense: Floats) -> Floats:
        return np.asarray(self.intercepts + sparse @ self.of_sparse + dense @ self.of_dense)


def solve_ridge(
    sparse: csr_array, dense: Floats, targets: Floats, penalty: float, tolerance: float
) -> RidgeWeights:
    """Conjugate gradients on the dual, for all columns of `targets` at once.

    It stops once the residuals have shrunk by the factor `tolerance`.
    """

    def weights_of(duals: Floats) -> RidgeWeights:
        return RidgeWeights(np.zeros_like(duals[0]), sparse.T @ duals, dense.T @ duals)

    def sums(table: Floats) -> Floats:
        return np.asarray(table.sum(axis=0, dtype=np.float64), np.float32)

    def means(table: Floats) -> Floats:
        return sums(table) / np.float32(len(table))

    # Duals that sum to zero leave the intercept without a penalty.
    residuals: Floats = targets - means(targets)
    duals, direction = np.zeros_like(targets), residuals.copy()
    squares = first = sums(residuals**2)
    for _ in range(_MOST_STEPS):
        if squares.sum() <= tolerance**2 * first.sum():
            break
        image = weights_of(direction).predict(sparse, dense) + np.float32(penalty) * direction
        image -= means(image)
        step = squares / sums(direction * image).clip(1e-30)
        duals += step * direction
        residuals -= step * image
        before, squares = squares, sums(residuals**2)
        direction = residuals + squares / before.clip(1e-30) * direction
    weights = weights_of(duals)
    return weights._replace(intercepts=means(targets - weights.predict(sparse, dense)))
