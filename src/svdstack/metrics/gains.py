"""A quick measure of what a member adds to others, without the stacker."""

from collections.abc import Sequence

import numpy as np

from svdstack.features.ratings import Floats


def gain(member: Floats, others: Sequence[Floats], truth: Floats) -> float:
    """By how much adding `member` lowers the RMSE of a least-squares blend of `others`."""
    return _blend_rmse(others, truth) - _blend_rmse([*others, member], truth)


def _blend_rmse(members: Sequence[Floats], truth: Floats) -> float:
    design = np.column_stack([np.ones(len(truth)), *members])
    weights = np.linalg.lstsq(design.T @ design, design.T @ truth)[0]
    return float(np.std(design @ weights - truth))
