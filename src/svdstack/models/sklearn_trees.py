"""scikit-learn's boosted trees as arrays. It has no public way to give them, so this is the one
module that reads its private attributes."""

from typing import Any

import numpy as np

from svdstack.models.trained.forest import Trees


def export(booster: Any, n_trees: int) -> Trees:
    """A histogram booster's first trees, without the constant that it starts from."""
    trees = [predictor.nodes for (predictor,) in booster._predictors[: max(1, n_trees)]]
    nodes, sizes = np.concatenate(trees), [len(tree) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    is_leaf = nodes["is_leaf"] == 1
    missing = np.where(nodes["missing_go_to_left"], nodes["left"], nodes["right"])
    children = np.column_stack([nodes["left"], nodes["right"], missing])
    splits = nodes[~is_leaf]
    # A split of the missing from all the rest has an infinite threshold.
    thresholds = nodes["num_threshold"].clip(-1e300, 1e300)
    gains = np.bincount(splits["feature_idx"], splits["gain"], booster.n_features_in_)
    return Trees(
        roots.astype(np.int32),
        np.where(is_leaf, -1, nodes["feature_idx"]).astype(np.int32),
        np.where(is_leaf, nodes["value"] * (n_trees > 0), thresholds),
        (children + roots.repeat(sizes)[:, None]).astype(np.int32),
        np.asarray(gains * (n_trees > 0), np.float64),
    )
