"""The settings as keywords, spelt out for editors and for `help()`. `Settings` checks them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypedDict, TypeVar

if TYPE_CHECKING:
    from pandas import DataFrame

    from svdstack.io.options import DateOrder, Duplicates
    from svdstack.metrics.metric import Metric
    from svdstack.settings.members import Member

    Path = str | PathLike[str]

    class ArrowTable(Protocol):
        """A Polars frame, an Arrow table or the like."""

        def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...

    Data = Path | DataFrame | ArrowTable

F = TypeVar("F", bound=Callable[..., Any])


class Keywords(TypedDict, total=False):
    train: Data | Sequence[Data]
    test: Data | None
    sample_submission: Data | None
    metric: str | Metric | None
    preset: Literal["fast", "default", "best"]
    history: Data | Sequence[Data] | None
    user_features: Data | Sequence[Data] | None
    item_features: Data | Sequence[Data] | None
    test_pairs: bool
    context: bool | str | Sequence[str] | None

    implicit: bool
    liked_from: float | None
    allow_seen: bool | None
    in_order: bool
    positive_share: float | None

    models: str | Sequence[str | Member] | None
    trials: int | None
    set: Mapping[str, Any] | None
    search: Mapping[str, Any] | None
    time_limit: float | str | None
    seed: int
    seeds: int | None

    folds: int | None
    split: Literal["auto", "random", "time", "user-latest", "user", "item"]
    fold_seed: int
    fold_file: Data | None

    out: Path | None
    round_to_scale: bool
    save: Path | None
    save_model: bool
    force: bool
    upload_model: bool
    name: str | None
    workspace: Path
    threads: int | None
    scheduler: str | None

    sep: str | None
    columns: str | None
    test_columns: str | None
    history_columns: str | None
    submission_columns: str | None
    encoding: str | None
    features_encoding: str | None
    decimal: Literal[".", ","] | None
    date_order: DateOrder | None
    time_format: str | None
    ignore_times: bool
    train_ratings: Path | None
    history_marker: float | None
    rating_scale: str | tuple[float, float] | None
    drop_bad_ratings: bool
    duplicates: Duplicates | None
    test_layout: bool
    grid: bool


def spelt_out(function: F) -> F:
    """Show each keyword in the signature of a function that ends in `**settings`."""
    signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    *own, rest = signature.parameters.values()
    listed = [
        inspect.Parameter(name, keyword, default=None, annotation=hint.__forward_arg__)
        for name, hint in Keywords.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *listed, rest])
    return function
