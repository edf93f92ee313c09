"""The re-ranker's features that a user's own function computes, from raw ids."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from svdstack.arrays import Floats, Offsets
from svdstack.data.candidates import Candidates, run_starts
from svdstack.data.columns import Column
from svdstack.data.frames import Decoder
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.queries import Queries
from svdstack.errors import InputError, counted, name_of, running_users_code
from svdstack.features.interaction_features import Features
from svdstack.fingerprints import fingerprint

FeatureFunction = Callable[..., Any]
_ONE_AT_A_TIME = threading.RLock()  # The test's blocks are scored on several threads.


@dataclass(frozen=True, eq=False)
class ForeignFeatures:
    """Calls `function(candidates, interactions[, history])`. No file can hold it."""

    name: str
    function: FeatureFunction
    code: str
    """What stands for the function in a key."""
    decoder: Decoder
    context: tuple[str, ...]
    _names: list[str] = field(default_factory=list, init=False)
    """The columns that its first call gave."""

    @staticmethod
    def of(
        functions: Sequence[FeatureFunction], decoder: Decoder, context: tuple[str, ...]
    ) -> tuple[ForeignFeatures, ...]:
        plain = [name_of(function) for function in functions]
        names = [f"{one} {n}" if plain.count(one) > 1 else one for n, one in enumerate(plain, 1)]
        return tuple(
            ForeignFeatures(name, function, fingerprint(function), decoder, context)
            for name, function in zip(names, functions, strict=True)
        )

    def fit(self, known: Ratings) -> Features:
        is_logged = known.pairs.groups is not None
        return partial(self._columns, self.decoder.interactions(known), is_logged)

    def _columns(
        self, interactions: pd.DataFrame, is_logged: bool, queries: Queries, candidates: Candidates
    ) -> dict[str, Column]:
        frame, table = self._frame(candidates, is_logged), dict[str, Floats]()
        for rows, more in self._calls(queries, candidates):
            given = frame.take(rows).reset_index(drop=True)
            with _ONE_AT_A_TIME:
                with running_users_code(f"The feature {self.name}"):
                    made = self.function(given.copy(), interactions.copy(deep=False), **more)
                for name, values in self._checked(made, given).items():
                    table.setdefault(name, np.empty(len(frame), np.float32))[rows] = values
        empty = np.empty(0, np.float32)
        return {f"{self.name}: {n}": Column("number", table.get(n, empty)) for n in self._names}

    def _frame(self, candidates: Candidates, is_logged: bool) -> pd.DataFrame:
        """Only logged rows have times and context among the held-out rows, as well as the test."""
        pairs = candidates.pairs
        shown = replace(
            pairs, context={n: c for n, c in pairs.context.items() if n in self.context}
        )
        frame = self.decoder.pairs(shown if is_logged else Pairs(pairs.users, pairs.items), True)
        sizes = np.diff(run_starts(candidates.query_of_row, pairs.groups))
        return frame.assign(group=np.repeat(np.arange(len(sizes)), sizes))

    def _calls(
        self, queries: Queries, candidates: Candidates
    ) -> Iterator[tuple[Offsets, dict[str, pd.DataFrame]]]:
        """The rows for each call, and any further arguments."""
        if not _takes_history(self.function):
            yield from [(np.arange(len(candidates)), {})] if len(candidates) else []
            return
        # A user's later history holds their earlier answers, so no call has two of their queries.
        turns = pd.Series(queries.users).groupby(queries.users).cumcount().to_numpy()
        of_rows = turns[candidates.query_of_row]
        for turn in np.unique(of_rows):
            _, history = self.decoder.histories(queries.take(np.flatnonzero(turns == turn)))
            yield np.flatnonzero(of_rows == turn), {"history": history}

    def _checked(self, made: object, given: pd.DataFrame) -> dict[str, Floats]:
        columns = {}
        for name, values in self._as_frame(made, given).items():
            if name in ("user", "item"):
                if (values.astype("str") != given[name]).any():
                    raise self._error(f"names other {name}s than the candidates', or reorders them")
            elif not (name in given and values.equals(given[name])):
                columns[str(name)] = self._numbers(str(name), values, given)
        if not columns:
            raise self._error("gave no column of its own")
        self._names[:] = self._names or columns
        if odd := sorted(columns.keys() ^ {*self._names}):
            raise self._error(f"gave the column {odd[0]!r} for some candidates, and not for others")
        return columns

    def _as_frame(self, made: Any, given: pd.DataFrame) -> pd.DataFrame:
        frame = None
        if isinstance(made, pd.DataFrame | pd.Series | np.ndarray | Mapping | list):
            with suppress(ValueError, TypeError):
                frame = pd.DataFrame(made)
        if frame is None or frame.columns.has_duplicates:
            raise self._error(
                f"gave a {type(made).__name__} that is no table. Give a DataFrame with distinct "
                "columns, a Series or an array"
            )
        if len(frame) != len(given):
            raise self._error(
                f"gave {counted(len(frame), 'row')} for {counted(len(given), 'candidate')}"
            )
        # Rows that were sorted still have the candidates' index.
        if frame.index.dtype.kind == "i" and frame.index.sort_values().equals(given.index):
            return frame.sort_index()
        return frame.reset_index(drop=True)

    def _numbers(self, name: str, values: pd.Series[Any], given: pd.DataFrame) -> Floats:
        if (values := values.infer_objects()).dtype.kind not in "biuf":
            raise self._error(f"gave the column {name!r}, which does not hold numbers")
        numbers = values.to_numpy(np.float64, na_value=np.nan)
        if not (finite := np.isfinite(numbers)).all():
            user, item = given[["user", "item"]].iloc[int(finite.argmin())]
            raise self._error(
                f"gave NaN or infinity in the column {name!r}, for user {user!r} and item "
                f"{item!r}. Fill in what is missing, as with fillna(-1)"
            )
        return numbers.clip(-1e30, 1e30).astype(np.float32)

    def _error(self, problem: str) -> InputError:
        return InputError(f"The feature {self.name} {problem}.")


def _takes_history(function: FeatureFunction) -> bool:
    with suppress(ValueError, TypeError):  # A compiled function may have no signature.
        return "history" in inspect.signature(function).parameters
    return False
