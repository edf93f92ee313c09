"""New users' vectors from a few ratings, with the items held fixed.

A new user starts from what the model's implicit sums make of their ratings. The rest of the vector
is a normal regression, whose prior is how that rest varies among the trained users.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.features.ids import Codes, known_or_last
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.models.sparse import group_by
from svdstack.models.trained.embedding import Embedding
from svdstack.models.trained.links import Link, OrderedLink

Doubles = NDArray[np.float64]
_EXAMPLE_USERS = 2000
_NEWTON_STEPS = 4
_BIAS_SHRINKAGE = 5


def fold_in_users(
    users: Embedding,
    items: Embedding,
    link: Link | OrderedLink,
    predict: Callable[[Pairs], Floats],
    new: Ratings,
    trained_on: Ratings,
) -> Embedding:
    """`users`, with a row worked out afresh for each user in `new`."""
    trained = np.unique(trained_on.pairs.users)
    examples = np.random.default_rng(0).permutation(trained)[:_EXAMPLE_USERS]
    sample = trained_on.take(np.isin(trained_on.pairs.users, examples))
    examples, counts, starts = _starting_rows(items, link, sample)
    rests = np.column_stack([users.vectors[examples], users.biases[examples]]) - starts
    # Busy users' vectors are the least shrunk, so they show the prior's true spread best.
    shares = np.sqrt(counts) / np.sqrt(counts).sum()
    centre = shares @ rests
    root: Any = np.linalg.qr((rests - centre) * np.sqrt(shares)[:, None], mode="r")
    noise = (
        float(sample.values.var()) + float(np.mean((predict(sample.pairs) - sample.values) ** 2))
    ) / 2

    codes, _, starts = _starting_rows(items, link, new)
    table = _grown(users, int(codes.max()) + 1)
    firsts, positions = group_by(new.pairs.users, len(table))
    for code, start in zip(codes, starts, strict=True):
        rows = positions[firsts[code] : firsts[code + 1]]
        row = _regress(items, link, new.take(rows), start + centre, root, noise or 1.0)
        table.vectors[code], table.biases[code] = row[:-1], row[-1]
    if table.variances is not None:
        table.variances[codes] = np.median(table.variances[examples], axis=0)
    return table


def _starting_rows(
    items: Embedding, link: Link | OrderedLink, ratings: Ratings
) -> tuple[Codes, NDArray[np.intp], Doubles]:
    """(users, their numbers of ratings, their sums over x and y with a bias of zero)."""
    codes, rows, counts = np.unique(ratings.pairs.users, return_inverse=True, return_counts=True)
    columns, norms = known_or_last(ratings.pairs.items, len(items)), counts[rows] ** -0.5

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


def _regress(
    items: Embedding,
    link: Link | OrderedLink,
    ratings: Ratings,
    start: Doubles,
    root: Doubles,
    noise: float,
) -> Doubles:
    """Gauss-Newton through the link, for a row with the prior N(start, rootᵀ root)."""
    columns = known_or_last(ratings.pairs.items, len(items))
    design = np.column_stack([items.vectors[columns], np.ones(len(columns))])
    base, design = design @ start + items.biases[columns], design @ root.T
    weights = np.zeros(len(root))
    for _ in range(1 if isinstance(link, Link) else _NEWTON_STEPS):
        scores = (base + design @ weights).astype(np.float32)
        slopes = link(scores + 0.5, None) - link(scores - 0.5, None)
        linear = design * slopes[:, None]
        targets = ratings.values - link(scores, None) + linear @ weights
        if len(columns) < len(root):
            weights = linear.T @ np.linalg.solve(
                linear @ linear.T + noise * np.eye(len(columns)), targets
            )
        else:
            weights = np.linalg.solve(
                linear.T @ linear + noise * np.eye(len(root)), linear.T @ targets
            )
    return start + weights @ root


def _grown(table: Embedding, n_codes: int) -> Embedding:
    """A copy with rows for at least `n_codes` codes, the added ones as for an unknown user."""
    rows = np.minimum(np.arange(max(len(table), n_codes + 1)), len(table) - 1)
    return replace(
        table, **{name: part[rows] for name, part in vars(table).items() if part is not None}
    )
