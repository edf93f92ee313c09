"""The trainer of time-SVD++: SVD++'s, with the time effects laid out for the kernel."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from svdstack.arrays import Indices
from svdstack.data.interactions import Dataset
from svdstack.kernels.sgd_schedule import LOOKAHEAD, TimeParameters
from svdstack.kernels.sorting import number_by_first_use
from svdstack.kernels.threads import Threads
from svdstack.kernels.vectors import aligned_zeros
from svdstack.models.svd.time_effects import Drift, TimeEffects, time_terms
from svdstack.models.svd.trainers import SGDSettings, SVDPlusPlusTrainer

T = TypeVar("T", bound=np.number)
_ROWS_IN_CACHE = 4096


class TimeTrainer(SVDPlusPlusTrainer):
    def __init__(
        self,
        settings: SGDSettings,
        data: Dataset,
        rng: np.random.Generator,
        rate: float,
        shrinkage: float,
    ) -> None:
        super().__init__(settings, data, rng)
        # Only the drifts have weights other than 1, and the kernel wants those first.
        located = sorted(data.derived(time_terms), key=lambda one: not isinstance(one[0], Drift))
        rows, self.time_rate = self.schedule.rows, rate
        assert rows is not None
        self.terms = tuple(term for term, _, _ in located)
        self.ends = np.cumsum([0, *map(len, self.terms)])
        columns = _table([at for _, at, _ in located], rows, np.uint32)
        columns += self.ends[:-1].astype(np.uint32)
        weights = [weights for term, _, weights in located if isinstance(term, Drift)]
        # In the order of their first use, most effects are read one after another.
        self.slots = np.full(self.ends[-1], self.ends[-1], np.uint32)
        number_by_first_use(columns[: len(rows)].ravel(), self.slots)
        counts = np.zeros(len(self.slots) + 1, np.float32)
        for (term, at, _), slots in zip(located, self._by_term(self.slots), strict=True):
            counts[slots] = np.bincount(at, minlength=len(term))
        self.time_penalty = np.float32(shrinkage) / counts.clip(min=1)
        self.effects = TimeParameters(
            columns, _table(weights, rows, np.float32), aligned_zeros(len(counts), 2), np.float32(0)
        )

    def _run_epoch(self, threads: Threads) -> float:
        self.effects = self.effects._replace(rate=np.float32(self._rate() * self.time_rate))
        np.maximum(1 - self.effects.rate * self.time_penalty, 0, out=self.effects.table[:, 1])
        return super()._run_epoch(threads)

    def _times(self) -> TimeEffects:
        return TimeEffects(self.terms, self._by_term(self.effects.table[self.slots, 0]))

    def _by_term(self, values: NDArray[T]) -> tuple[NDArray[T], ...]:
        return tuple(np.split(values, self.ends[1:])[:-1])


def _table(columns: Sequence[NDArray[np.number]], rows: Indices, kind: type[T]) -> NDArray[T]:
    """These rows of the columns side by side, and `LOOKAHEAD` more of zeros."""
    table = np.empty((len(rows), len(columns)), kind)
    for start in range(0, len(rows), _ROWS_IN_CACHE):
        block = slice(start, start + _ROWS_IN_CACHE)
        for n, column in enumerate(columns):
            table[block, n] = column[block]
    # Whole rows at a time, which misses the cache once for a row and not for each column.
    ordered = np.zeros((len(rows) + LOOKAHEAD, len(columns)), kind)
    table.take(rows, axis=0, out=ordered[: len(rows)], mode="clip")
    return ordered
