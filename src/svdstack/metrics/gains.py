"""A quick measure of what a member adds to others, without the stacker."""

from collections.abc import Sequence

import numpy as np

from svdstack.features.ratings import Floats
from svdstack.metrics.judge import Judge
from svdstack.metrics.scales import from_scale, to_scale


def gain(member: Floats, others: Sequence[Floats], truth: Floats, judge: Judge) -> float:
    """By how much adding `member` improves a least-squares blend of `others`."""
    scores = (_blend_score(members, truth, judge) for members in (others, [*others, member]))
    return judge.ranking.gain(*scores)


def _blend_score(members: Sequence[Floats], truth: Floats, judge: Judge) -> float:
    scale = judge.metric.scale
    design = np.column_stack([np.ones(len(truth)), *(to_scale(one, scale) for one in members)])
    weights = np.linalg.lstsq(design.T @ design, design.T @ to_scale(truth, scale))[0]
    return judge.score_estimates(truth, from_scale(design @ weights, scale))
