"""Ratings and interactions in memory, with their ids encoded."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from svdstack.arrays import Bounds, Codes, Floats, Mask, Seconds
from svdstack.data.columns import GROUP, Column, ColumnKind, RowSelection
from svdstack.data.ids import IdMap
from svdstack.data.stored import MAY_BE_NAN, Sizes, require, shaped, stored, within

T = TypeVar("T")
TARGET_EVENT = 1
"""With several kinds of event, a row's value is the number of its kind. This is the target's."""


@stored("Pairs")
@dataclass(frozen=True, eq=False)
class Pairs:
    """Rows of (user, item) codes, and whatever further columns they have."""

    users: Codes
    items: Codes
    times: Annotated[Seconds | None, MAY_BE_NAN] = None
    """Seconds since 1970. Only ratings that were folded in without a time have NaN."""
    context: dict[str, Column] = field(default_factory=dict)

    @staticmethod
    def empty() -> Pairs:
        return Pairs(np.empty(0, np.int32), np.empty(0, np.int32))

    @staticmethod
    def joined(*parts: Pairs) -> Pairs:
        """All the parts' rows in order, with the columns that they all have."""
        times = [part.times for part in parts if part.times is not None]
        shared = [name for name in parts[0].context if all(name in p.context for p in parts)]
        return Pairs(
            np.concatenate([part.users for part in parts]),
            np.concatenate([part.items for part in parts]),
            np.concatenate(times) if len(times) == len(parts) else None,
            {name: Column.joined([part.context[name] for part in parts]) for name in shared},
        )

    def __len__(self) -> int:
        return len(self.users)

    @property
    def groups(self) -> Codes | None:
        """For candidates that were shown together, each row's group. Two users' may be equal."""
        return np.asarray(self.context[GROUP].values, np.int32) if GROUP in self.context else None

    def in_groups(self, groups: NDArray[np.integer]) -> Pairs:
        return self.with_columns({GROUP: Column("group", groups.astype(np.int32))})

    def take(self, rows: RowSelection) -> Pairs:
        times = None if self.times is None else self.times[rows]
        context = {name: column.take(rows) for name, column in self.context.items()}
        return Pairs(self.users[rows], self.items[rows], times, context)

    def with_columns_of(self, other: Pairs) -> Pairs:
        """These rows with just the columns of `other`, and missing values in any they lack."""
        times = np.full(len(self), np.nan) if self.times is None else self.times
        context = {
            name: self.context.get(name) or column.blank(len(self))
            for name, column in other.context.items()
        }
        return replace(self, times=None if other.times is None else times, context=context)

    def with_columns(self, columns: dict[str, Column]) -> Pairs:
        return replace(self, context=self.context | columns)

    def estimates(self) -> Floats:
        """The columns that are members' predictions, side by side."""
        columns = [column.values for column in self.context.values() if column.kind == "estimate"]
        return np.column_stack([np.empty((len(self), 0), np.float32), *columns])

    def transposed(self) -> Pairs:
        return replace(self, users=self.items, items=self.users)

    def check(self, sizes: Sizes) -> None:
        columns = [column.values for column in self.context.values()]
        shaped("the rows' columns", (len(self),), self.users, self.items, self.times, *columns)
        within("the users", 0, sizes.n_users - 1, self.users)
        within("the items", 0, sizes.n_items - 1, self.items)


@stored("Ratings")
@dataclass(frozen=True, eq=False)
class Ratings:
    """Pairs and the rating of each."""

    pairs: Pairs
    values: Floats

    @staticmethod
    def joined(*parts: Ratings) -> Ratings:
        """All the parts' ratings in order, with the columns that they all have."""
        pairs = Pairs.joined(*(part.pairs for part in parts))
        return Ratings(pairs, np.concatenate([part.values for part in parts]))

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: RowSelection) -> Ratings:
        return Ratings(self.pairs.take(rows), self.values[rows])

    def interactions(self) -> Ratings:
        """The rows without any candidates that were shown and not chosen."""
        if self.pairs.groups is None:
            return self
        return Ratings(replace(self.pairs, context={}), self.values).take(self.values > 0)

    def transposed(self) -> Ratings:
        return Ratings(self.pairs.transposed(), self.values)

    def check(self, sizes: Sizes) -> None:
        require(len(self.pairs), "there are no ratings")
        shaped("the ratings", (len(self.pairs),), self.values)


@stored("SideFeatures")
@dataclass(frozen=True, eq=False)
class SideFeatures:
    """What is known about users or items besides their ratings: one row for each code."""

    matrix: csr_array
    groups: Codes
    """For each column of the matrix, the number of the file's column that it came from."""
    columns: tuple[Column, ...] = ()
    """The table's text and vectors, from which each model makes the features that suit it."""


@dataclass(frozen=True, eq=False)
class Dataset:
    """Everything that one fit may see. Users and items without ratings are allowed."""

    ratings: Ratings
    n_users: int
    n_items: int
    history: Pairs = field(default_factory=Pairs.empty)
    """Pairs that were looked at. They may repeat, and may also be rated."""
    user_features: SideFeatures | None = None
    item_features: SideFeatures | None = None
    part_of: Pairs | None = None
    """All the rated pairs, if a fold of them is held out. What is chosen by the data's size is
    chosen by theirs, so that the folds and the refit get the same model."""
    negative_rate: float | None = None
    """If the rows are candidates labelled 1 or 0, the share of the negatives that was sampled."""
    graded: bool = False
    """Whether the values of interactions say how much each was liked, and are no counts."""
    clipped_to: Bounds | None = None
    """The range to which the values were clipped, if they had outliers."""
    events: Codes | None = None
    """The kind of event of each of `ratings`, if there are several kinds."""
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)
    _lock: threading.RLock = field(default_factory=threading.RLock, init=False, repr=False)

    def derived(self, build: Callable[..., T], *args: Hashable) -> T:
        """`build(self, *args)`, worked out once and shared by every fit on this data set."""
        with self._lock:
            if (build, args) not in self._derived:
                self._derived[build, args] = build(self, *args)
            return cast(T, self._derived[build, args])

    def transposed(self) -> Dataset:
        """The same data with users and items swapped."""
        return self.derived(_transpose)


def _transpose(data: Dataset) -> Dataset:
    return Dataset(
        data.ratings.transposed(),
        data.n_items,
        data.n_users,
        data.history.transposed(),
        data.item_features,
        data.user_features,
        data.part_of and data.part_of.transposed(),
        data.negative_rate,
        data.graded,
        data.clipped_to,
        data.events,
    )


class Summary(NamedTuple):
    mean: float
    spread: float
    """The standard deviation, or 1 if all ratings are equal."""
    scale: tuple[float, float]


def summarise(data: Dataset) -> Summary:
    values = data.ratings.values
    mean = float(values.mean(dtype=np.float64))
    # In pieces, since a temporary of the whole would set a large fit's peak memory.
    pieces = np.array_split(values, 1 + len(values) // 2**16)
    variance = sum(np.square(piece - mean).sum(dtype=np.float64) for piece in pieces) / len(values)
    return Summary(
        mean, float(np.sqrt(variance)) or 1.0, (float(values.min()), float(values.max()))
    )


Spellings = tuple[tuple[float, str], ...]
"""Each level of the ratings, from the lowest, and how the training file writes it."""


@stored("Layout")
@dataclass(frozen=True)
class Layout:
    """How the training rows were laid out, to read later ones alike."""

    names: tuple[str, ...] = ()
    """The names of the user's, the item's and any time's column, if they had any."""
    moment: float | None = None
    """One of the times, in seconds, if there were any."""
    context: tuple[tuple[str, ColumnKind], ...] = ()
    marks: tuple[str, ...] = ()
    """The `mark` of each column of `context`."""
    spellings: Spellings = ()
    time_format: str = ""
    """How the times were written: their unit, the order of their dates, or `order` for none."""
    ties_in_order: bool = False
    """Whether a user's rows of one time count as one after another, and not as a basket."""
    numbered_lines: bool = False
    """Whether each line was a sequence with no user's id, so that its number stands for one."""
    event: str = ""
    """The name of the column of events, if there was one."""
    group: str = ""
    """The name of the column that says which candidates were shown together, if there was one."""

    @staticmethod
    def of(
        pairs: Pairs, names: tuple[str, ...] = (), spellings: Spellings = (), time_format: str = ""
    ) -> Layout:
        context = {name: column for name, column in pairs.context.items() if column.is_read}
        return Layout(
            names[: 2 if pairs.times is None else 3],
            None if pairs.times is None else float(pairs.times[0]),
            tuple((name, column.kind) for name, column in context.items()),
            tuple(column.mark for column in context.values()),
            spellings,
            "" if pairs.times is None else time_format,
        )

    def check(self, sizes: Sizes) -> None:
        require(len(self.marks) in (0, len(self.context)), "the context lacks its marks")


@stored("Implicit")
@dataclass(frozen=True)
class Implicit:
    """The training rows are interactions. Their values are counts, ratings or kinds of event."""

    liked_from: float | None = None
    """Only ratings from this one up are positives."""
    allow_seen: bool = False
    """A user's list may hold items that they already have."""
    positive_share: float | None = None
    """The share of each user's test pairs that are positive, if the organiser states it."""
    events: tuple[str, ...] = field(default=(), repr=False)
    """The kinds of event, numbered from TARGET_EVENT. Stored digests hash the repr."""

    @property
    def has_counts(self) -> bool:
        return self.liked_from is None and not self.events

    def positives(self, values: Floats) -> Mask:
        """Marks the rows that can be answers."""
        if self.liked_from is None:
            return self.seen(values)
        return values >= np.float32(self.liked_from)

    def seen(self, values: Floats) -> Mask:
        """Marks the rows that make their item seen."""
        return np.equal(values, TARGET_EVENT) if self.events else np.ones(len(values), bool)


@stored("Audience")
@dataclass(frozen=True, eq=False)
class TargetUsers:
    """The users who are to get lists."""

    users: Codes
    """Each once, in the submission's order."""
    answers: Pairs | None = None
    """For scoring only: distinct positives. An item that training lacks has a code beyond all."""
    grades: NDArray[np.float64] | None = None
    """How relevant each of the `answers` is, if they differ. NDCG goes by them."""
    histories: Ratings | None = None
    """With --test-history, all that each has done by the time they ask. No fit sees it."""


VisibleRows = Literal["all", "earlier", "none"]
"""Which of the rows to be put in order count as shown, for the features of the others."""


@stored("TestGroups")
@dataclass(frozen=True, eq=False)
class TestGroups:
    """The groups of candidates that are to be put in order."""

    ids: IdMap
    """The groups' ids, or with no --group the users'. The test's pairs have their codes."""
    column: str
    """The name of their column, or "" if each user's candidates are one group."""
    in_training: bool
    """Whether the training rows are in such groups too, which a fold must keep whole."""
    visible: VisibleRows
    answers: Pairs | None = None
    """For scoring only: distinct positives, with each one's group in place of its user."""
    grades: NDArray[np.float64] | None = None
    histories: Ratings | None = None
    """With --test-history, all that each user has done. No fit sees it."""


@stored("Mixture")
@dataclass(frozen=True, eq=False)
class PairSampling:
    """An estimate of how a test file's positive and negative pairs were sampled."""

    share: float
    """The share of the pairs that are positive."""
    by_popularity: bool
    n_pairs: int
    group: int | None
    """How many pairs each user has, if all have the same number."""
    is_told: bool
    weights: NDArray[np.float64] | None = None
    """Each item's probability as a negative, if that is neither uniform nor by popularity."""
    pool: NDArray[np.bool_] | None = None
    """The items that the test's pairs are limited to, if they are."""
    source: Literal["drawn", "new items", "rated"] = "drawn"
    """`new items`: no test item occurs in training. `rated`: negatives are disliked items."""
    how: str = ""
    """`weights`, `pool` and `source` in words, if any is set."""

    @property
    def n_positives(self) -> float:
        return self.share * self.n_pairs

    @property
    def positives_each(self) -> int | None:
        return self.group and max(1, round(self.share * self.group))


class SampledPairs(NamedTuple):
    """Held-out positives among drawn negatives, as the test's pairs seem to be."""

    rows: Ratings
    """The pairs labelled 1 or 0, sorted by fold, then user, then item."""
    folds: Codes
    reason: str
