"""`Task`, and the functions that choose its parts for ratings, given pairs, groups and lists."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from svdstack.arrays import UNBOUNDED
from svdstack.data.candidates import Candidates, Top
from svdstack.data.columns import GROUP
from svdstack.data.ids import IdMap
from svdstack.data.interactions import Dataset, Implicit, Pairs, Ratings, TargetUsers, TestGroups
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.feedback import ExplicitFeedback, Feedback, ImplicitFeedback
from svdstack.ensemble.members import Fitted, Prediction, Role
from svdstack.ensemble.output import Output
from svdstack.ensemble.retrieval import (
    AllItems,
    Depth,
    GroupScores,
    PairScores,
    Retrieval,
    TopLists,
)
from svdstack.ensemble.stacker import RidgeStacker
from svdstack.errors import InputError
from svdstack.features.event_features import EventFeatures
from svdstack.features.exposure_features import ClickRates, ExposureFeatures
from svdstack.features.foreign import FeatureFunction, ForeignFeatures
from svdstack.features.group_features import GroupFeatures, ItemNumbers
from svdstack.features.interaction_features import (
    FeatureSource,
    InteractionFeatures,
    PopularityAmong,
)
from svdstack.features.sequence_features import SequenceFeatures, side_indicators
from svdstack.features.target_encoding import choose_crosses
from svdstack.features.vectors import vector_columns
from svdstack.io.competition import Competition
from svdstack.io.submission import YES_OR_NO, RatingScale, RatingTemplate
from svdstack.io.submission.lists import ListTemplate
from svdstack.io.submission.orders import OrderTemplate
from svdstack.metrics.evaluator import Evaluator
from svdstack.metrics.metric import Metric
from svdstack.metrics.registry import ndcg
from svdstack.models.bayesian import MAX_PROBIT_LEVELS
from svdstack.settings.members import Trait
from svdstack.splitting.folds import Folds
from svdstack.splitting.groups import GroupSplitter
from svdstack.splitting.splitters import ListSplitter, PairSplitter, RatingSplitter, Split, Splitter
from svdstack.tasks.answers import GroupAnswers, ListAnswers, RowAnswers
from svdstack.tasks.groups import GroupHoldout
from svdstack.tasks.holdout import Holdout
from svdstack.tasks.lists import ListHoldout, validate_lists
from svdstack.tasks.pairs import PairHoldout
from svdstack.tasks.ratings import RatingHoldout
from svdstack.tasks.reranking import as_counts
from svdstack.tasks.test_set import TestPass, TestQueries, TestRows, TestSet

_Sources = tuple[FeatureSource, ...]
_NO_RATINGS = "it predicts ratings, which only lists with --liked-from have a use for"
_NO_LABELS = "it predicts labels, and the training rows are all positives"


@dataclass(frozen=True, eq=False)
class Task:
    """What a competition asks for under a metric. The flows run every task alike."""

    competition: Competition
    metric: Metric
    evaluator: Evaluator
    splitter: Splitter
    holdout_of: Callable[[Split], Holdout]
    test: TestSet
    feedback: Feedback = field(default_factory=ExplicitFeedback)
    retrieval: Retrieval = field(default_factory=AllItems)
    feature_sources: tuple[FeatureSource, ...] = ()
    """The sources of the re-ranker's features."""
    unusable: Mapping[Role, str] = field(default_factory=dict)
    """The roles that no member can have in this task, each with the reason."""

    @property
    def depth(self) -> Depth | None:
        """How long a list each retriever gives, if the rows are retrieved and not given."""
        return self.retrieval.depth if isinstance(self.retrieval, TopLists) else None

    @property
    def has_retrievers(self) -> bool:
        return Role.RETRIEVER not in self.unusable

    def group_ids(self, test_rows: Pairs) -> pd.Index | None:
        """The organiser's id for each test row's group, if the rows are in groups."""
        groups = self.competition.groups
        if groups is None or test_rows.groups is None:
            return None
        return groups.ids.decode(test_rows.groups)

    def hold_out(self, folds: Folds | None) -> Holdout:
        return self.holdout_of(Split(self.competition, folds))

    def training_data(self, role: Role) -> Dataset:
        """All the rows, as the members of this role would be given them."""
        whole = Split(self.competition, None)
        return (
            as_counts(self.feedback, whole, None) if role is Role.RETRIEVER else whole.dataset(None)
        )

    def ensemble(
        self,
        members: dict[str, Fitted],
        inputs: dict[str, tuple[str, ...]],
        stacker: RidgeStacker | None,
    ) -> Ensemble:
        """An `Ensemble` with the default output. It keeps context only if a member reads it."""
        data = self.competition
        if not any(member.reads_context for member in members.values()):
            kept = {name: c for name, c in data.ratings.pairs.context.items() if name == GROUP}
            pairs = replace(data.ratings.pairs, context=kept)
            data = replace(data, ratings=replace(data.ratings, pairs=pairs))
        if data.target_users and data.target_users.histories is not None:
            # The model does not keep the test's histories, so it must not seem to know their users.
            data = replace(data, users=IdMap(data.users.labels[: data.n_users]))
        return Ensemble(
            data.users,
            data.items,
            data.ratings,
            members,
            stacker,
            data.layout,
            inputs,
            Output("number" if data.groups else self.metric.submits),
            self.feedback,
            self.retrieval,
            self.feature_sources,
            allowed=data.allowed,
        )

    def predict_test(self, member: Fitted) -> Prediction:
        """What one member gives for the whole test, for a model that cannot be kept."""
        blocks: list[Prediction] = []
        how = TestPass(keep=lambda _, block: blocks.append(block))
        self.test.predict(self.ensemble({"": member}, {}, None), how)
        tops = [block for block in blocks if isinstance(block, Top)]
        return Top.joined(tops) if tops else blocks[0]

    @cached_property
    def traits(self) -> set[Trait]:
        """The properties of the data by which presets choose further members."""
        data, levels = self.competition, self.evaluator.levels
        pairs, n_levels = data.ratings.pairs, 0 if levels is None else len(levels)
        n_texts = sum(column.kind == "text" for column in pairs.context.values())
        has: dict[Trait, bool] = {
            "text": n_texts > 0,
            "several texts": n_texts > 1,
            "context": bool(pairs.context),
            "times": pairs.times is not None,
            "two levels": n_levels == 2,
            "levels to choose": 2 <= n_levels <= MAX_PROBIT_LEVELS
            and self.metric.submits != "mean",
            "side tables": bool(data.user_features or data.item_features),
            "new items": bool(data.item_features) and len(np.unique(pairs.items)) < data.n_items,
            "vectors": bool(vector_columns(pairs.context)),
            "ratings": bool(data.implicit and data.implicit.liked_from is not None)
            and Role.SCORER not in self.unusable,
            "candidates": data.groups is not None,
            "labels": pairs.groups is not None,
            "repeats": self.feedback.allow_seen or bool(data.implicit and data.implicit.events),
        }
        return {trait for trait in has if has[trait]}


def make_task(
    competition: Competition,
    metric: Metric,
    rounded: bool = False,
    functions: Sequence[FeatureFunction] = (),
) -> Task:
    """With `rounded`, submitted ratings are rounded to the steps of their scale."""
    if (implicit := competition.implicit) is None:
        if functions:
            raise InputError("features= is for interactions. Ratings take more columns as context.")
        return _ratings(competition, metric, rounded)
    context = tuple(dict(competition.layout.context))
    features = (
        *_count_features(implicit),
        *ForeignFeatures.of(functions, competition.decoder, context),
    )
    if competition.groups:
        return _groups(competition, metric, implicit, features, competition.groups)
    if competition.target_users:
        return _lists(competition, metric, implicit, features, competition.target_users)
    return _given_pairs(competition, metric, implicit, features)


def _ratings(data: Competition, metric: Metric, rounded: bool) -> Task:
    evaluator = Evaluator(metric, data.ratings.values)
    scale = RatingScale.of(data.ratings.values, rounded=rounded, spellings=data.spellings)
    return Task(
        data,
        metric,
        evaluator,
        RatingSplitter(data),
        partial(RatingHoldout, metric=metric, evaluator=evaluator, scale=scale),
        _test_rows(data, evaluator, scale, has_rmse=True),
        unusable={Role.RETRIEVER: "it ranks items, which needs a list metric or --implicit"},
    )


def _given_pairs(data: Competition, metric: Metric, implicit: Implicit, features: _Sources) -> Task:
    evaluator, feedback = Evaluator(metric, YES_OR_NO.levels), ImplicitFeedback(implicit)
    splitter = PairSplitter(data, implicit, data.test or Pairs.empty())
    retrieval = PairScores(Depth.of(1, 1))
    return Task(
        data,
        metric,
        evaluator,
        splitter,
        lambda split: PairHoldout(split, metric, feedback, features, splitter, retrieval),
        _test_rows(data, evaluator, YES_OR_NO, has_rmse=False),
        feedback,
        retrieval,
        features,
        {Role.SCORER: _NO_RATINGS},
    )


def _groups(
    data: Competition, metric: Metric, implicit: Implicit, features: _Sources, groups: TestGroups
) -> Task:
    assert data.test
    assert isinstance(data.template, OrderTemplate)
    feedback, retrieval = ImplicitFeedback(implicit), GroupScores(Depth.of(1, 1), metric.length)
    trained, answers = data.without_history().ratings.pairs, None
    splitter: PairSplitter | GroupSplitter = PairSplitter(data, implicit, data.test)
    unusable = {Role.SCORER: _NO_LABELS} if implicit.liked_from is None else {}
    if trained.groups is not None:
        splitter, unusable = GroupSplitter(data), {}
        real_times = trained.times is not None and data.timing != "order"
        features += (
            ClickRates(choose_crosses(trained)),
            ExposureFeatures(groups.visible, real_times),
        )
    elif groups.visible != "none":
        features += (PopularityAmong(np.unique(data.test.users)),)
    if trained.times is not None and groups.histories is not None:
        features += (_sequence_features(data),)
    features += (ItemNumbers.of(data.item_features),) if data.item_features else ()
    features += (GroupFeatures(),)
    if groups.answers:
        given = Candidates.by_group(data.test, data.n_items)
        folds = np.zeros(len(groups.ids), np.int8)
        answers = GroupAnswers.of(metric, given, groups.answers, groups.grades, folds)
    return Task(
        data,
        metric,
        Evaluator(metric, YES_OR_NO.levels),
        splitter,
        lambda split: GroupHoldout(split, metric, feedback, features, splitter, retrieval),
        TestRows(data.test, answers, RatingScale(*UNBOUNDED), data.template, groups.histories),
        feedback,
        retrieval,
        features,
        unusable,
    )


def _lists(
    data: Competition, metric: Metric, implicit: Implicit, features: _Sources, targets: TargetUsers
) -> Task:
    assert isinstance(data.template, ListTemplate)
    users, feedback = targets.users, ImplicitFeedback(implicit)
    depth, answers = Depth.of(metric.length, len(users)), None
    if data.ratings.pairs.times is not None:
        features += (_sequence_features(data),)
    if targets.answers:
        lists = pd.Index(users).get_indexer(pd.Index(targets.answers.users)).astype(np.int32)
        positives = replace(targets.answers, users=lists).take(lists >= 0)
        grades = None if targets.grades is None else targets.grades[lists >= 0]
        answers = ListAnswers(metric, [users], [positives], grades)
    unusable = {Role.SCORER: _NO_RATINGS} if implicit.liked_from is None else {}
    if targets.histories is not None:
        unusable.setdefault(
            Role.SCORER, "it knows users by their ids, and cannot read --test-history"
        )

    def holdout_of(split: Split) -> ListHoldout:
        lists = validate_lists(split, metric, feedback, users, depth.kept)
        return ListHoldout(split, metric, feedback, features, depth, users, lists)

    return Task(
        data,
        metric,
        Evaluator(metric, YES_OR_NO.levels),
        ListSplitter(data, implicit, targets, data.template.length),
        holdout_of,
        TestQueries(
            users,
            targets.histories,
            answers,
            depth,
            data.n_items,
            data.template.of_length(metric.length),
        ),
        feedback,
        TopLists(depth),
        features,
        unusable,
    )


def _count_features(implicit: Implicit) -> _Sources:
    """The features that every task on interactions has."""
    if implicit.events:
        return InteractionFeatures(repeats=True), EventFeatures(implicit.events)
    return (InteractionFeatures(implicit.allow_seen),)


def _sequence_features(data: Competition) -> SequenceFeatures:
    # A last row, with no values, stands for unknown items.
    side = side_indicators(data.item_features, data.n_items + 1) if data.item_features else None
    return SequenceFeatures(data.timing != "order", side)


def _test_rows(
    data: Competition, evaluator: Evaluator, scale: RatingScale, has_rmse: bool
) -> TestRows:
    pairs, answers, template = data.test or Pairs.empty(), None, None
    if data.test and data.test_ratings is not None:
        answers = RowAnswers(
            Ratings(pairs, data.test_ratings), evaluator, scale if has_rmse else None
        )
    if isinstance(data.template, RatingTemplate):
        template = data.template.holding(evaluator.metric.submits, scale)
    return TestRows(pairs, answers, scale, template)


def checked_task(
    competition: Competition,
    metric: Metric,
    rounded: bool,
    functions: Sequence[FeatureFunction] = (),
) -> Task:
    """`make_task`, which refuses a metric that does not suit the competition."""
    if metric.needs_groups and not competition.groups:
        raise InputError(f"--metric {metric.name} needs each user's or group's own --candidates.")
    if (metric.submits == "list") != bool(competition.target_users or competition.groups):
        raise InputError(f"--metric {metric.name} and the run are not both about lists. Run again.")
    if competition.implicit:
        _check_implicit(metric, competition, rounded)
    else:
        Evaluator(metric, competition.ratings.values).check()
    if rounded and metric.submits == "probability":
        raise InputError(f"--metric {metric.name} wants probabilities. Drop --round-to-scale.")
    return make_task(competition, metric, rounded, functions)


def _check_implicit(metric: Metric, competition: Competition, rounded: bool) -> None:
    if metric.submits in ("mean", "number"):
        raise InputError(
            "Interactions have no ratings to predict. Give a --metric for lists, such as ndcg@10, "
            "or for given pairs, such as accuracy or auc."
        )
    if not (competition.target_users or competition.test):
        raise InputError(
            f"--implicit with --metric {metric.name} needs pairs to score: give --test."
        )
    own = competition.without_history().ratings
    if own.pairs.groups is not None and own.values.min() > 0 and metric.function is not ndcg:
        raise InputError(
            f"Every label is {own.values.min():g} or more, so under {metric.name} every candidate "
            "is a hit. Say which labels count with --liked-from, or give --metric ndcg@K."
        )
    if competition.target_users and competition.n_items < 2:
        raise InputError(
            "The training file has only one item, so there is nothing to rank. If another column "
            "holds the items, say so with --columns."
        )
    if rounded:
        raise InputError("Interactions have no scale to round to. Drop --round-to-scale.")
