"""Finding values among ratings that are none: outliers, and markers for "not rated"."""

import numpy as np

from svdstack.arrays import Floats
from svdstack.errors import counted
from svdstack.io.options import ReadOptions
from svdstack.io.table import RawTable

FEWEST_STARS = 4
_JUDGED_ROWS = 200_000
_FAR = 4
"""An outlier lies this many times the other ratings' range beyond them."""
_RARE = 0.01
_MOST_STEPS = 21
_CODES, _FEW_ROWS = (9, 99), 10
_UNEVEN = 8
"""The longest step of a rating scale, as a multiple of the shortest."""


def check_all_are_ratings(
    ratings: Floats, table: RawTable, options: ReadOptions, *, in_fit: bool = False
) -> None:
    """Refuse an outlying rating, or a value that seems to mean "not rated".

    --rating-scale turns the check off. `table` has the same rows as `ratings`. `in_fit` words the
    advice for an estimator's `fit`.
    """
    marker = options.history_marker
    rated = ratings if marker is None else ratings[ratings != np.float32(marker)]
    if options.rating_range or not options.needs_ratings or not len(rated):
        return
    scale = f"{rated.min():g},{rated.max():g}"
    scale = f"rating_scale=({scale})" if in_fit else f"--rating-scale {scale}"
    some = rated[:: len(rated) // _JUDGED_ROWS + 1]
    found = _find_marker(some) if marker is None else None
    if found is not None and (options.liked_from is None or found >= options.liked_from):
        remedy = "leave those rows out" if in_fit else f"give --history-marker {found:g}"
        raise table.error(
            int((ratings == found).argmax()),
            f"the rating {found:g}, in {counted(int((ratings == found).sum()), 'row')}, "
            f'stands apart from the others. If it means "not rated", {remedy}. '
            f"If it is a rating, give {scale}.",
        )
    for sign in (1, -1):
        if (edge := _edge_before_outliers(rated, some, sign)) is not None:
            value = rated.max() if sign > 0 else rated.min()
            ends = sorted((edge, rated.min() if sign > 0 else rated.max()))
            remedy = f"give --rating-scale {ends[0]:g},{ends[1]:g} --drop-bad-ratings"
            remedy = "leave its row out" if in_fit else remedy
            raise table.error(
                int((ratings == value).argmax()),
                f"the rating {value:g} is far from the rest, which end at {edge:g}. If it is a "
                f"slip, mend it, or {remedy}. If it is a rating, give {scale}.",
            )


def _edge_before_outliers(ratings: Floats, some: Floats, sign: int) -> float | None:
    """The last rating before a gap with only a few outliers beyond it. A long tail has no gap."""
    some = np.sort(sign * some.astype(float))
    n_rare = max(1, int(_RARE * len(some)))
    if len(some) < 3 or (start := some[n_rare - 1]) == (edge := some[-1 - n_rare]):
        return None
    beyond = ratings[ratings > edge] if sign > 0 else -ratings[ratings < -edge]
    steps = np.unique(np.append(beyond, edge))
    apart = np.diff(np.unique(some[n_rare - 1 : -n_rare]))
    is_even = len(apart) < _MOST_STEPS and apart.max() <= _UNEVEN * apart.min()
    is_scale = is_even and np.mean(some == edge) >= 2 * _RARE
    has_long_tail = steps[:-1] - np.median(some) > 3 * (np.quantile(some, 0.95) - np.median(some))
    factors = np.where((steps[:-1] == edge) & is_scale, 1, np.where(has_long_tail, np.inf, _FAR))
    gaps = np.flatnonzero(np.diff(steps) > factors * (steps[:-1] - start))
    return sign * float(steps[gaps[0]]) if len(gaps) else None


def _find_marker(ratings: Floats) -> float | None:
    """A common value, such as 0, -1 or 99, that stands apart from the rating scale."""
    levels, counts = np.unique(ratings, return_counts=True)
    if len(levels) < 4:
        return None
    shares, span = counts / counts.sum(), levels[-2] - levels[1]
    # Counts get steadily rarer from 0 up. A marker is a spike beside the ratings' own peak.
    is_spike = counts[0] > 1.5 * counts[1] and counts[2:].max() > counts[1] and shares[0] >= 0.02
    is_scale = len(levels) <= _MOST_STEPS + 1
    is_stars = is_scale or (levels[1] == 1 and levels[-1] in (5, 10))  # Means have finer steps.
    if levels[0] == 0 and is_spike and is_stars:
        return 0.0
    # -1, 0, 1, 2 may be a scale. One that goes on, or has finer steps, starts at 0.
    if levels[0] == -1 and levels[1] >= 0 and (levels[1] > 0 or len(levels) > 5):
        return -1.0
    for at, gap in ((-1, levels[-1] - levels[-2]), (0, levels[1] - levels[0])):
        is_far = gap > 3 * (span + levels[2] - levels[1])
        # Surveys code "no answer" as 9 or 99, well beyond a scale whose top level is in use.
        is_code = abs(levels[at]) in _CODES and is_scale and gap >= 3 * np.sort(np.diff(levels))[-2]
        is_code = is_code and min(counts[at], counts[1 if at == 0 else -2]) >= _FEW_ROWS
        if shares[at] > _RARE and counts[at] > 1 and (is_far or is_code):
            return float(levels[at])
    return None
