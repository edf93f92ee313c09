"""Each retriever's scores in dense float64 arithmetic, with no neighbour left out.

`R` is users by items, with 1 for a pair that occurs.
"""

import numpy as np
from scipy.optimize import nnls


def _off_diagonal(square):
    return square - np.diag(np.diag(square))


def _discounted(R, discount):
    return R * R.sum(axis=1, keepdims=True) ** (-discount / 2)


def popularity(R, model):
    return np.tile(R.sum(axis=0), (len(R), 1))


def rp3beta(R, model):
    sizes, Z = R.sum(axis=0), _discounted(R, model.discount)
    return R @ _off_diagonal(Z.T @ Z / np.outer(sizes**model.discount, sizes**model.beta))


def item_knn(R, model):
    side = R.T if model.dual else R
    sizes, Z = side.sum(axis=0), _discounted(side, model.discount)
    lengths = np.outer(sizes ** (1 - model.asymmetry), sizes**model.asymmetry)
    likeness = _off_diagonal(Z.T @ Z / (lengths + model.shrinkage)) ** model.power
    return likeness @ R if model.dual else R @ likeness


def slim(R, model):
    """An exact non-negative ridge for each column. Use it with l1=0."""
    Z = _discounted(R.T if model.dual else R, model.discount)
    penalties = np.sqrt(model.l2 + model.dropout * np.square(Z).sum(axis=0))
    W = np.zeros((Z.shape[1],) * 2)
    for target, others in enumerate(~np.eye(len(W), dtype=bool)):
        design = np.vstack([Z[:, others], np.diag(penalties[others])])
        W[others, target] = nnls(design, np.pad(Z[:, target], (0, len(W) - 1)))[0]
    return W.T @ R if model.dual else R @ W


def ease(R, model):
    Z = _discounted(R, model.discount)
    gram = Z.T @ Z
    P = np.linalg.inv(gram + np.diag(model.l2 + model.dropout * np.diag(gram)))
    return R @ _off_diagonal(-P / np.diag(P))


def graph_svd(R, model):
    sizes = R.sum(axis=0)
    Z = _discounted(R, 1) / np.sqrt(sizes)
    values, axes = (part[..., -model.n_factors :] for part in np.linalg.eigh(Z.T @ Z))
    smooth = axes * (model.smoothing * values**model.tilt) @ axes.T
    return R * sizes**-model.own @ (_off_diagonal(Z.T @ Z) + smooth) * sizes**model.other


def als_users(R, items, model):
    """The exact best vector of each user, for these vectors of the items."""
    weights, ridge = 1 + model.confidence * R, model.penalty * np.eye(items.shape[1])
    return np.array(
        [
            np.linalg.solve(items.T * w @ items + ridge, items.T @ (w * row))
            for w, row in zip(weights, R, strict=True)
        ]
    )


def softmax_loss(inputs, outputs, shown, hidden, negatives, temperature):
    """Of one user, for negatives that stand for all the items."""
    user = inputs[shown].sum(axis=0)
    odds = np.exp(outputs @ user / np.linalg.norm(user) / temperature)
    return np.log1p(odds[negatives].sum() / odds[hidden]).sum()


def content_by_vectors(R, vectors, model):
    """With no categories, no text and fewer items than it keeps neighbours."""
    centred = vectors - vectors.mean(axis=0)
    unit = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    alike = _off_diagonal(unit @ unit.T).clip(0) ** model.power
    counts = 1 + R.sum(axis=0)
    prior = (counts / counts.max()) ** model.popularity
    return model.text_weight * R / R.sum(axis=1, keepdims=True) @ alike * prior


def content_als(R, factors, content, model):
    """From ALS's factors of the items, and a row of content for each."""
    known = R.any(axis=0)
    targets = factors[known] / np.linalg.norm(factors[known], axis=1, keepdims=True)
    design = np.column_stack([np.ones(len(content)), content])
    penalties = np.diag([0, *[model.map_penalty] * content.shape[1]])
    weights = np.linalg.solve(
        design[known].T @ design[known] + penalties, design[known].T @ targets
    )
    mapped, counts = design @ weights, 1 + R.sum(axis=0)
    prior = (counts / counts.max()) ** model.popularity
    return als_users(R, factors, model) @ (prior * mapped.T / np.linalg.norm(mapped, axis=1))
