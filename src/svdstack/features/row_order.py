"""Times for rows of which only the order is known."""

import numpy as np
from numpy.typing import NDArray

from svdstack.features.ids import Codes
from svdstack.features.ratings import Seconds
from svdstack.features.time_units import DAY

END = 365.0 * DAY
"""The last row's time. The rows are spread over a year."""
TEST_TIME = 1.07 * END
"""Given to test rows: about as long after the training rows as a held-out row comes."""


def times_from_order(users: Codes) -> Seconds:
    """Where each user's rows stand together, their order says nothing of other users'.

    Then every user's history is stretched over the same span.
    """
    n_runs = 1 + np.count_nonzero(users[1:] != users[:-1])
    counts = np.bincount(users)
    if n_runs > np.count_nonzero(counts):
        return END * np.arange(1, len(users) + 1) / len(users)
    return np.asarray(END * (places_within(users) + 1) / counts[users])


def places_within(groups: NDArray[np.integer]) -> NDArray[np.intp]:
    """Each row's number, from 0, in its run of equal values."""
    starts = np.flatnonzero(np.append(True, groups[1:] != groups[:-1]))[: len(groups)]
    return np.arange(len(groups)) - np.repeat(starts, np.diff(np.append(starts, len(groups))))
