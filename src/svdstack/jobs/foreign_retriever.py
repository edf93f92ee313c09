"""Members that are somebody else's retriever, and so work on raw ids."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from svdstack.arrays import Codes, Floats
from svdstack.data.candidates import Candidates, ItemFilter, Top
from svdstack.data.frames import Decoder
from svdstack.data.ids import UNKNOWN
from svdstack.data.queries import QUERIES_AT_ONCE, Queries
from svdstack.ensemble.members import Retriever
from svdstack.errors import InputError, running_users_code
from svdstack.splitting.splitters import Split
from svdstack.tasks.foreign_scores import N_FOR_THE_SHIFT, ItemScores, scores_of, top_of


@dataclass(frozen=True, eq=False)
class ForeignRetriever(Retriever):
    """A fitted foreign retriever that answers encoded queries. No file can hold it.

    It is asked for one query at a time, since one query's history may hold another's answers.
    """

    label: str
    retriever: Any
    decoder: Decoder
    n_items: int
    """How many items a fit sees. Those beyond are only in the test, and get no score."""
    allow_seen: bool

    def top(self, queries: Queries, n: int, item_filter: ItemFilter) -> Top:
        wanted = max(n, N_FOR_THE_SHIFT) if item_filter.allowed is None else self.n_items
        with threadpool_limits(1, user_api="openmp"):
            return top_of(self._ask(queries, wanted), queries, n, item_filter)

    def score(self, queries: Queries, candidates: Candidates) -> Floats:
        rule = ItemFilter(self.allow_seen)
        with threadpool_limits(1, user_api="openmp"):
            return scores_of(self._ask(queries, self.n_items), queries, candidates, rule)

    def similar(self, item: int) -> Floats:
        return np.zeros(self.n_items, np.float32)

    @property
    def nbytes(self) -> int:
        return 0

    def _ask(self, queries: Queries, n: int) -> Iterator[ItemScores]:
        named, codes = pd.Index([]), np.empty(0, np.int32)
        for user, history in self._histories(queries):
            wanted = min(n + len(history), self.n_items)  # Seen items may be taken out.
            with running_users_code(f"{self.label}: retrieve, for user {user!r},"):
                made = self.retriever.retrieve(user, history, wanted)
            scores = self._checked(made, user)
            if not scores.index.is_(named):  # Scores of all items tend to share one index.
                named, codes = scores.index, self._encode(scores.index, user)
            known = codes < self.n_items
            yield ItemScores(codes[known], scores.to_numpy(np.float64)[known])

    def _histories(self, queries: Queries) -> Iterator[tuple[str, pd.DataFrame]]:
        for some in map(queries.take, queries.blocks(QUERIES_AT_ONCE)):
            owners, rows = self.decoder.histories(some)
            bounds = pairwise(np.searchsorted(owners, np.arange(len(some) + 1)))
            for user, (start, end) in zip(
                self.decoder.users.decode(some.users), bounds, strict=True
            ):
                yield user, rows.iloc[start:end].reset_index(drop=True)

    def _checked(self, made: object, user: str) -> pd.Series[Any]:
        scores = pd.Series(dict(made)) if isinstance(made, Mapping) else made
        if not isinstance(scores, pd.Series) or scores.index.nlevels > 1:
            found = f"gave a {type(made).__name__}"
            raise self._error(found, user, "Give a Series or a dict of scores by item id.")
        if len(scores) and scores.dtype.kind not in "biuf":
            raise self._error("gave scores that are no numbers", user, "Give one for each item.")
        if not np.isfinite(scores.to_numpy(np.float64, na_value=np.nan)).all():
            raise self._error("gave NaN or infinity", user, "Leave out items that have no score.")
        return scores

    def _encode(self, ids: pd.Index[Any], user: str) -> Codes:
        codes = np.array([self._codes.get(one, UNKNOWN) for one in ids.tolist()], np.int32)
        if (codes == UNKNOWN).any() and not ids.hasnans:
            codes = self.decoder.items.encode(ids)  # Slower, but it knows other spellings.
        if (unknown := codes == UNKNOWN).any():
            found = f"named the unknown item {ids[unknown].tolist()[0]!r}"
            raise self._error(found, user, "Give the ids that fit was given, not their positions.")
        if (again := pd.Index(codes).duplicated()).any():
            found = f"named the item {ids[again].tolist()[0]!r} twice"
            raise self._error(found, user, "Give each item one score.")
        return codes

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {label: code for code, label in enumerate(self.decoder.items.labels.tolist())}

    def _error(self, problem: str, user: str, advice: str) -> InputError:
        return InputError(f"{self.label}: retrieve {problem} for user {user!r}. {advice}")


def fit_retriever(label: str, retriever: Any, split: Split, fold: int | None) -> ForeignRetriever:
    data, retriever = split.competition, clone(retriever, safe=False)
    assert data.implicit
    rows = data.decoder.interactions(split.dataset(fold).ratings.interactions())
    with threadpool_limits(1, user_api="openmp"), running_users_code(f"{label}: fit"):
        retriever.fit(rows)
    return ForeignRetriever(label, retriever, data.decoder, data.n_items, data.implicit.allow_seen)
