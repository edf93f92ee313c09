"""Everything that opens what earlier releases stored: model files, workspaces and pickles.

Each stored object is rebuilt as today's class when it is read, so no other module knows of them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdstack.arrays import Bounds, Codes
from svdstack.data.archive import Builders
from svdstack.data.ids import IdMap
from svdstack.data.interactions import Dataset, TargetUsers
from svdstack.data.stored import TAGS
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.feedback import ImplicitFeedback
from svdstack.ensemble.members import AveragedRetriever, Retriever
from svdstack.ensemble.output import Output
from svdstack.ensemble.retrieval import PairScores, TopLists
from svdstack.features.interaction_features import InteractionFeatures
from svdstack.features.outliers import winsorised
from svdstack.io.competition import Competition
from svdstack.io.formats import Text
from svdstack.io.submission import RatingScale, RatingTemplate
from svdstack.io.submission.lists import ListStyle, ListTemplate
from svdstack.io.writing import Template, joined
from svdstack.metrics.decision_rules import Mean
from svdstack.models.registry import MODELS
from svdstack.models.retrievers.scoring import HistoryWeights

_PICKLED_MODULES = re.compile(
    r"svdstack\.(features\.(arrays|columns|crosses|describing|effects|habits|histograms|ids"
    r"|interactions|meta|ratings|tabulating|terms|timelines|times)|metrics\.decisions"
    r"|models\.(blend|boosted|candidates|chances|list_blend|merged|sgd|stacker|text"
    r"|(kernels|ranking|trained)(\.\w+)?))"
)
_TAG_OF_PICKLED_CLASS = {"Embedding": "Table", "RidgeStacker": "Stacker"}
"""Every other class in an older pickle is named as its tag is."""


def builders(format_number: int) -> Builders:
    """The builders for this archive format's tags whose meaning has since changed."""
    if format_number >= 4:
        return {}
    return {
        **{
            tag: partial(_retriever, kind)
            for kind, tag in TAGS.items()
            if issubclass(kind, Retriever)
        },
        "History": SimpleNamespace,
        "Competition": _competition,
        "Template": _rating_template,
        "ListStyle": SimpleNamespace,
        "ListTemplate": _list_template,
    }


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """A run.json of format 1 had no scores but the RMSEs, for the run and for each member."""
    scores = {"cv_score": record.get("cv_rmse"), "test_score": record.get("test_rmse")}
    members = [upgraded_record(member) for member in record.get("members", [])]
    return scores | record | ({"members": members} if members else {})


def as_ensemble(state: Mapping[str, Any]) -> Ensemble | None:
    """The `Ensemble` for a model's fields up to format 3, or None if these are other fields."""
    if not {"users", "items", "ratings", "members", "stacker", "layout"} <= state.keys():
        return None
    submits, implicit = state.get("submits", "mean"), state.get("implicit")
    share = implicit.positive_share if implicit and submits == "level" else None
    model = Ensemble(
        *(state[name] for name in ("users", "items", "ratings", "members", "stacker", "layout")),
    )
    output = Output(submits, state.get("decision", Mean()), state.get("chances"), share)
    model = replace(
        model, inputs=state.get("inputs") or {}, output=output, profiles=state.get("profiles")
    )
    if implicit is None:
        return model
    feedback, rows = ImplicitFeedback(implicit), model.ratings
    if implicit.liked_from is None and not model.stacker:
        rows = rows.take(rows.values != 0)  # Estimators kept these rows, which are no positives.
    counts = Dataset(feedback.as_counts(model.ratings), len(model.users), len(model.items))
    clipped_to = winsorised(counts).clipped_to
    return replace(
        model,
        ratings=rows,
        members={name: _clipping(one, clipped_to) for name, one in model.members.items()},
        feedback=feedback,
        retrieval=(TopLists if submits == "list" else PairScores)(state["depth"]),
        feature_sources=(InteractionFeatures(implicit.allow_seen),),
    )


def _retriever(kind: type, /, history: SimpleNamespace | None = None, **state: object) -> object:
    """Build a retriever without its old copy of the histories, which the model's rows give."""
    weights = {"weights": HistoryWeights(history.recency)} if history else {}
    return _from_fields(kind, **state, **weights)


def _from_fields(kind: type, /, **state: object) -> object:
    """Build `kind`, without the fields that it has lost or that a pickle only cached."""
    return kind(**{one.name: state[one.name] for one in fields(kind) if one.name in state})


def _clipping(member: Any, clipped_to: Bounds | None) -> Any:
    """Make a retriever clip counts, as its old copy of the histories was clipped."""
    if isinstance(member, AveragedRetriever):
        return replace(member, parts=tuple(_clipping(part, clipped_to) for part in member.parts))
    if isinstance(getattr(member, "weights", None), HistoryWeights):
        return replace(member, weights=replace(member.weights, clipped_to=clipped_to))
    return member


def _competition(audience: TargetUsers | None = None, **state: Any) -> Competition:
    return Competition(**state, target_users=audience)


def _rating_template(
    before: Text,
    after: Text,
    scale: RatingScale,
    suffix: str = ".csv",
    decimal: str = ".",
    encoding: str = "utf-8",
    as_levels: bool = False,
) -> RatingTemplate:
    """`after` is null on a line that has no prediction, which is never the last."""
    has_gap = after.is_valid()
    above = pc.if_else(has_gap, "", joined([before, "\n"]))
    before = joined([pa.concat_arrays([pa.array([""]), above[:-1]]), before])
    texts = before.filter(has_gap), joined([after.drop_null(), "\n"])
    text = Template("", *texts, "lines", "\t", suffix, encoding)
    return RatingTemplate(text, scale, decimal, as_levels)


def _list_template(
    style: SimpleNamespace,
    before: Text,
    after: Text,
    items: Text,
    length: int,
    fewest: Codes,
    a_row_each: bool,
) -> ListTemplate:
    old, gaps = style, np.arange(len(before), dtype=np.int32)
    head = "" if old.header is None else old.header + "\n"
    in_fields = old.has_fields and not a_row_each
    after = joined([after, "\n"])
    text = Template(head, before, after, "delimited", old.sep, old.suffix, old.encoding)
    text = replace(text, syntax="lines") if in_fields else text
    new = ListStyle(old.mark, old.opening, old.closing)
    new = ListStyle(old.sep, quoting="csv if needed") if in_fields else new
    owners, places = np.divmod(gaps, length) if a_row_each else (gaps, None)
    return ListTemplate(text, items, length, fewest, owners, new, places, a_row_each)


class PickledModules(Loader):
    """Stands in for the modules that older pickles name, and that no longer exist."""

    def spec(self, name: str) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _PICKLED_MODULES.fullmatch(name) else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _pickled_class


def _pickled_class(name: str) -> type:
    if not name.lstrip("_")[:1].isupper():
        raise AttributeError(name)
    unchanged: list[type] = [IdMap, *(type(model()) for model in MODELS.values())]
    if same := next((kind for kind in unchanged if kind.__name__ == name), None):
        return same
    tag = _TAG_OF_PICKLED_CLASS.get(name, name)
    kind = {tag: kind for kind, tag in TAGS.items()}.get(tag)
    if kind and not fields(kind):  # Its pickle has no state.
        return kind
    build = builders(2).get(tag) or (kind and partial(_from_fields, kind))
    if name in ("Blend", "ListBlend"):
        build = lambda **state: as_ensemble(state)  # noqa: E731
    return type(name, (_Unpickled,), {"build": staticmethod(build or SimpleNamespace)})


class _Unpickled:
    """Becomes today's object once it has its state."""

    build: ClassVar[Callable[..., object]]

    def __new__(cls, *cached: object) -> Self:
        return super().__new__(cls)

    def __setstate__(self, state: dict[str, object]) -> None:
        made = self.build(**state)
        vars(self).update(vars(made))
        if is_dataclass(made):
            self.__class__ = type(made)  # type: ignore[assignment]
