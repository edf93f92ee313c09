"""Ratings that are read as they are, but may not be what they seem."""

from collections.abc import Callable

import numpy as np

from svdstack.features.ratings import Floats

_JUDGED_ROWS = 200_000
_FAR = 4
"""How many times the range of all the others a rating must lie beyond them."""
_RARE = 0.01


def far_outliers(ratings: Floats, place_of: Callable[[float], str]) -> list[str]:
    """`place_of` says where the lowest or the highest rating stands."""
    notes = []
    low, high = np.quantile(_some(ratings), [_RARE, 1 - _RARE], method="nearest").astype(float)
    for sign, start, edge in ((1, low, high), (-1, -high, -low)):
        beyond = sign * ratings[ratings >= edge if sign > 0 else ratings <= -edge].astype(float)
        if len(ratings) < 2 / _RARE:
            beyond = np.sort(sign * ratings.astype(float))[-2:]
        steps = np.unique(beyond)
        gaps = np.flatnonzero((np.diff(steps) > _FAR * (steps[:-1] - start)) & (steps[:-1] > start))
        if len(gaps):
            n_others = np.count_nonzero(beyond > steps[gaps[0]]) - 1
            value, nearest = sign * steps[-1], sign * steps[gaps[0]]
            more = f", as are {n_others:,} more" if n_others else ""
            notes.append(
                f"{place_of(value)}: the rating {value:g} is far from the rest{more}. They go "
                f"{'up' if sign > 0 else 'down'} to {nearest:g}. If it is a slip, mend it."
            )
    return notes


def unrated_marker(ratings: Floats, name: str) -> list[str]:
    """A 0, a -1 or a 99 that stands apart from the scale, and is common."""
    levels, counts = np.unique(_some(ratings), return_counts=True)
    if len(levels) < 4:
        return []
    shares = counts / counts.sum()
    # Counts and skewed ratings fall away from their zero. A scale has a hump of its own.
    is_spike = counts[0] > 1.5 * counts[1] and counts[2:].max() > counts[1] and shares[0] >= 0.02
    if levels[1] > 0 and (levels[0] == -1 or (levels[0] == 0 and is_spike)):
        at = 0
    elif (
        shares[-1] > 2 * _RARE
        and counts[-1] > 1
        and (levels[-1] - levels[-2] > 3 * (levels[-2] - levels[0]))
    ):
        at = -1
    else:
        return []
    return [
        f"{shares[at]:.0%} of the ratings in {name} are {levels[at]:g}, which stands apart from "
        f'the others. If it means "not rated", give --history-marker {levels[at]:g}.'
    ]


def _some(ratings: Floats) -> Floats:
    return ratings[:: len(ratings) // _JUDGED_ROWS + 1]
