"""Each user's candidates: a run of items in one long array, with where each run starts."""

import numpy as np

from svdstack.arrays import Codes, Floats, Offsets
from svdstack.kernels.compiling import kernel


@kernel
def places_in(lists: Codes, starts: Offsets, items: Codes, n_items: int) -> Codes:
    """Where each candidate stands in its row's list, or -1."""
    places, place_of = np.full(len(items), -1, np.int32), np.full(n_items, -1, np.int32)
    for row in range(len(lists)):
        for place in range(lists.shape[1]):
            if 0 <= lists[row, place] < n_items:
                place_of[lists[row, place]] = place
        for at in range(starts[row], starts[row + 1]):
            if 0 <= items[at] < n_items:
                places[at] = place_of[items[at]]
        for item in lists[row]:
            if 0 <= item < n_items:
                place_of[item] = -1
    return places


@kernel
def best_of(starts: Offsets, items: Codes, scores: Floats, n: int) -> tuple[Codes, Floats]:
    """Each row's `n` best candidates, and their scores. Of two equal ones, the earlier."""
    lists = np.full((len(starts) - 1, n), -1, np.int32)
    best = np.zeros((len(starts) - 1, n), np.float32)
    for row in range(len(lists)):
        for at in range(starts[row], starts[row + 1]):
            place = min(at - starts[row], n)
            while place > 0 and best[row, place - 1] < scores[at]:
                if place < n:
                    lists[row, place], best[row, place] = (
                        lists[row, place - 1],
                        best[row, place - 1],
                    )
                place -= 1
            if place < n:
                lists[row, place], best[row, place] = items[at], scores[at]
    return lists, best


@kernel
def fill_up(lists: Codes, barred: tuple[Offsets, Codes], spare: Codes, n_items: int) -> None:
    """Fill the end of each row from `spare`, in order, with items that it may have."""
    starts, theirs = barred
    last_row = np.full(n_items, -1, np.int64)
    for row in range(len(lists)):
        size = 0
        for at in range(starts[row], starts[row + 1]):
            if 0 <= theirs[at] < n_items:
                last_row[theirs[at]] = row
        while size < lists.shape[1] and 0 <= lists[row, size] < n_items:
            last_row[lists[row, size]], size = row, size + 1
        for item in spare:
            if size == lists.shape[1]:
                break
            if 0 <= item < n_items and last_row[item] != row:
                lists[row, size], size = item, size + 1
