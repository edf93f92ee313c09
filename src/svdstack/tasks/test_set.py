"""The test's rows or queries: sending them through the ensemble, and scoring the results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from svdstack.arrays import Codes, Floats, Offsets, Submitted
from svdstack.data.candidates import Candidates, Top
from svdstack.data.digests import digest_of
from svdstack.data.interactions import Pairs, Ratings
from svdstack.data.stored import stored
from svdstack.ensemble.encoded import ScoredBlock
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.members import Prediction, lists_among
from svdstack.ensemble.output import Output
from svdstack.ensemble.retrieval import Depth
from svdstack.io.submission import RatingScale, RatingTemplate
from svdstack.io.submission.lists import ListTemplate
from svdstack.io.submission.orders import OrderTemplate
from svdstack.tasks.answers import GroupAnswers, ListAnswers, RowAnswers
from svdstack.tasks.lists import places_in_lists

T = TypeVar("T")
R = TypeVar("R")
Scores = dict[str, float]


@dataclass(frozen=True)
class TestPass:
    """How the test is sent through the ensemble."""

    ready: Mapping[str, Prediction] = field(default_factory=dict)
    """Precomputed predictions for the whole test, by member. Those members are not run."""
    outputs: Callable[[str], Output] | None = None
    """Gives a member's output, if the members are to be scored on their own."""
    keep: Callable[[str, Prediction], None] = lambda member, predictions: None
    """Called with each member's predictions, a block at a time and in order."""
    threads: int = 1

    def map(self, work: Callable[[T], R], blocks: Sequence[T], first: T) -> Iterator[R]:
        """An ordered parallel map that holds at most one result per thread in memory."""
        if blocks and self.threads > 1:
            work(first)  # One row or query, so that what members set up lazily is set up once.
        with ThreadPoolExecutor(self.threads) as pool:
            for start in range(0, len(blocks), self.threads):
                yield from pool.map(work, blocks[start : start + self.threads])


@stored("TestResults")
@dataclass(frozen=True, eq=False)
class TestResults:
    submitted: Submitted
    scores: Scores
    """Empty unless the test file has answers."""
    member_scores: dict[str, Scores]


class PredictionTable(NamedTuple):
    """Predictions with a row for each pair, to be shown."""

    pairs: Pairs
    members: dict[str, Floats]
    submitted: Floats


@dataclass(frozen=True, eq=False)
class TestRows:
    """Rows that the organiser gave."""

    pairs: Pairs
    answers: RowAnswers | GroupAnswers | None
    scale: RatingScale
    template: RatingTemplate | OrderTemplate | None
    histories: Ratings | None = None
    """The users' histories, if --test-history adds to their training rows."""

    def predict(self, model: Ensemble, how: TestPass) -> TestResults:
        scorer = model.row_scorer(self.pairs, self.histories)

        def score(rows: Offsets | slice) -> tuple[Offsets | slice, ScoredBlock]:
            return rows, scorer(rows, how.ready)

        expected, *columns = np.empty((1 + len(model.members), len(self.pairs)), np.float32)
        members = dict(zip(model.members, columns, strict=True))
        for rows, block in how.map(score, model.blocks_of(self.pairs), slice(0, 1)):
            expected[rows] = block.estimates.clip(*model.scale)
            for name, column in members.items():
                column[rows] = block.by_member[name]
        submitted, alone = self.scale.snap(model.decide(self.pairs, expected)), {}
        for name, column in members.items():
            how.keep(name, column)
            if self.answers and how.outputs:
                own = self.scale.snap(how.outputs(name).decide(self.pairs, column))
                alone[name] = self.answers.scores(own, column)
        scores = self.answers.scores(submitted, expected) if self.answers else {}
        return TestResults(submitted, scores, alone)

    @property
    def seconds(self) -> float:
        """Roughly how long `predict` takes on one thread."""
        return 1e-5 * len(self.pairs)

    def table(self, members: Mapping[str, Prediction], submitted: Submitted) -> PredictionTable:
        return PredictionTable(self.pairs, self.columns(members), np.asarray(submitted, np.float32))

    def columns(self, members: Mapping[str, Prediction]) -> dict[str, Floats]:
        return {name: np.asarray(column) for name, column in members.items()}

    @property
    def digest(self) -> str:
        """A hash of what decides the results, besides the data, the metric and the members."""
        return digest_of(self.scale.steps)


@dataclass(frozen=True, eq=False)
class TestQueries:
    """Users who each get a list. Only a few blocks' candidates are ever in memory."""

    users: Codes
    histories: Ratings | None
    """Their histories, if --test-history adds to their training rows."""
    answers: ListAnswers | None
    depth: Depth
    n_items: int
    template: ListTemplate

    def predict(self, model: Ensemble, how: TestPass) -> TestResults:
        n, queries = self.template.length, model.queries(self.users, self.histories)
        starts = self.candidates(how.ready).starts if how.ready else None
        scored = list(model.members) if self.answers and how.outputs else []

        def ready(rows: slice) -> Iterator[tuple[str, Prediction]]:
            for name, whole in how.ready.items():
                if isinstance(whole, Top):
                    yield name, whole.take(rows)
                elif starts is not None:
                    yield name, whole[starts[rows.start] : starts[min(rows.stop, len(queries))]]

        def own_lists(block: ScoredBlock, member: str) -> Codes:
            if not isinstance(made := block.prediction(member), Top):
                made = block.retrieved.candidates.best(made, n)
            return model.filled(made.items[:, :n], block.queries)

        def answer(rows: slice) -> tuple[slice, ScoredBlock, list[Codes]]:
            block = model.score_queries(queries.take(rows), n, ready=dict(ready(rows)))
            own = [own_lists(block, member) for member in scored]
            return rows, block, [model.lists(block, n).items, *own]

        lists = np.empty((1 + len(scored), len(queries), n), np.int32)
        blocks = queries.blocks(model.retrieval.queries_at_once(n, self.n_items))
        for rows, block, theirs in how.map(answer, blocks, slice(0, 1)):
            lists[:, rows] = theirs
            for name in model.members:
                how.keep(name, block.prediction(name))
        scores, *alone = [self.answers.scores(one) if self.answers else {} for one in lists]
        return TestResults(lists[0].copy(), scores, dict(zip(scored, alone, strict=True)))

    @property
    def seconds(self) -> float:
        """Roughly how long `predict` takes on one thread."""
        return 1e-3 * len(self.users)

    def table(self, members: Mapping[str, Prediction], submitted: Submitted) -> PredictionTable:
        candidates = self.candidates(members)
        places = places_in_lists(candidates, submitted)
        return PredictionTable(candidates.pairs, self.columns(members), places)

    def columns(self, members: Mapping[str, Prediction]) -> dict[str, Floats]:
        """The members' predictions, as one number for each candidate."""
        candidates = self.candidates(members)
        return {
            name: candidates.scores_from(one) if isinstance(one, Top) else one
            for name, one in members.items()
        }

    @property
    def digest(self) -> str:
        return digest_of(self.depth)

    def candidates(self, members: Mapping[str, Prediction]) -> Candidates:
        tops = [*lists_among(members).values()]
        return Candidates.union(self.users, tops, self.depth.proposed, self.n_items)


TestSet = TestRows | TestQueries
