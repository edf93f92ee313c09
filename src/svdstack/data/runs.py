"""Runs: stretches of an array that belong together, such as one user's rows."""

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Codes, Offsets


def run_numbers(starts: Offsets) -> Codes:
    """The number of each row's run, given where each run starts and where the last ends."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))


def ranges_from(firsts: Offsets, sizes: Offsets) -> Offsets:
    """The runs of so many numbers from each of `firsts`, joined."""
    return np.asarray(np.repeat(firsts - (sizes.cumsum() - sizes), sizes) + np.arange(sizes.sum()))


def rows_of_runs(starts: Offsets, runs: NDArray[np.integer]) -> tuple[Offsets, Offsets]:
    """The size of each of these runs, and all their rows. A run that does not exist is empty."""
    exists = (runs >= 0) & (runs < len(starts) - 1)
    firsts = starts[np.where(exists, runs, 0)]
    sizes = starts[np.where(exists, runs + 1, 0)] - firsts
    return sizes, ranges_from(firsts, sizes)
