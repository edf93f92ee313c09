"""A quick measure of what a member adds to others, without the stacker."""

from collections.abc import Sequence

import numpy as np

from svdstack.features.ratings import Floats
from svdstack.metrics.metric import Metric


def gain(member: Floats, others: Sequence[Floats], truth: Floats, metric: Metric) -> float:
    """By how much adding `member` improves a least-squares blend of `others`."""
    scores = (_blend_score(members, truth, metric) for members in (others, [*others, member]))
    return metric.ranking.gain(*scores)


def _blend_score(members: Sequence[Floats], truth: Floats, metric: Metric) -> float:
    design = np.column_stack([np.ones(len(truth)), *members])
    weights = np.linalg.lstsq(design.T @ design, design.T @ truth)[0]
    return metric.score(truth, design @ weights)
