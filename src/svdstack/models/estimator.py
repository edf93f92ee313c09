"""What every model shares: raw ids, the dual, the epoch loop and the scikit-learn contract."""

from __future__ import annotations

import dataclasses
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import (
    Annotated,
    Any,
    ClassVar,
    Generic,
    Protocol,
    Self,
    SupportsIndex,
    TypeVar,
    get_type_hints,
)

import numpy as np
import pandas as pd
from pydantic import Field, TypeAdapter, ValidationError
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from svdstack.arrays import Doubles
from svdstack.data.ids import IdMap
from svdstack.data.interactions import Dataset, Layout, summarise
from svdstack.data.stored import PublicName
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.members import Fitted, Rescaled, Role, Scorer
from svdstack.errors import DivergenceError, InputError
from svdstack.features.outliers import winsorised
from svdstack.io.estimator_input import encode_training
from svdstack.io.options import ReadOptions
from svdstack.kernels.threads import Threads, one_blas_thread, usable_threads
from svdstack.metrics.evaluator import Evaluator
from svdstack.metrics.metric import RMSE, Metric, dataset_on
from svdstack.models.parameters import Count, Range, Share, with_settings

OnEpoch = Callable[[int, int, Callable[[], Fitted]], None]
"""Called after each epoch with (epoch from 1, epochs in all, snapshot). It may raise to stop."""
F = TypeVar("F", bound=Fitted)


class DefaultSeed(int):
    """A 0 that nobody typed, and that a run's `--seed` may therefore replace."""


DEFAULT_SEED = DefaultSeed(0)


class Trainer(Protocol):
    """A fit under way. It advances one epoch at a time, and knows nothing of duals or ids."""

    def advance(self, threads: Threads) -> None: ...

    def snapshot(self) -> Scorer: ...


class OneStep(Generic[F]):
    """The trainer of a model with no epochs."""

    def __init__(self, build: Callable[[Threads], F]) -> None:
        self.build = build
        self.built: F | None = None

    def advance(self, threads: Threads) -> None:
        self.built = self.built or self.build(threads)

    def snapshot(self) -> F:
        assert self.built is not None
        return self.built


@with_settings
class Estimator(BaseEstimator, ABC):  # type: ignore[misc]
    """A scikit-learn estimator over raw (user, item[, time]) rows.

    A model is a dataclass of settings with a `trainer`. The annotations say which values are valid.

    Settings:
        n_epochs: Passes over the training rows.
        dual: Train on the transposed matrix, so that users and items swap parts.
        n_jobs: Threads for one fit, or -1 for all. The result does not depend on it.
        random_state: The seed.
    """

    n_epochs: Count = 30
    dual: bool = False
    n_jobs: int | None = 1
    random_state: Annotated[int, Field(ge=0)] | None = DEFAULT_SEED

    role: ClassVar[Role]
    version: ClassVar[int] = 1
    """Raised whenever the same settings give other predictions, so that caches are not reused."""
    purpose: ClassVar[str] = ""
    """A one-line description of what the model is for."""
    has_dual: ClassVar[bool] = True
    """Whether `dual` makes another model. Where it does not, it is ignored."""
    uses_seed: ClassVar[bool] = True
    reads_context: ClassVar[bool] = False
    reads_history: ClassVar[bool] = False
    reads_side_features: ClassVar[bool] = False

    @abstractmethod
    def train(
        self, data: Dataset, on_epoch: OnEpoch | None = None, metric: Metric = RMSE
    ) -> Fitted:
        """Fit on encoded data, and leave this estimator as it is.

        `metric` gives the scale to train on, and scores early stopping.
        """

    @abstractmethod
    def memory(self, n_ratings: int, n_users: int, n_items: int) -> int:
        """Roughly the bytes that one fit needs beside its data set."""

    def search_space(self, data: Dataset) -> dict[str, Range]:
        return {}

    def why_not(self, data: Dataset) -> str | None:
        """Why this model cannot be used on this data, if it cannot."""
        return None

    def check_params(self) -> None:
        for name, adapter in _validators(type(self)).items():
            value = getattr(self, name)
            try:
                adapter.validate_python(
                    value.item() if isinstance(value, np.generic) else value, strict=True
                )
            except ValidationError as error:
                reason = error.errors()[0]["msg"].lower()
                raise InputError(f"{type(self).__name__}: {name}={value!r}: {reason}.") from None

    def predict(self, X: Any, allow_missing_columns: bool = False) -> Doubles:
        """For each row of `X` a rating, clipped to the training scale, or a retriever's score.

        Rows without the times or the context that the model reads are refused, unless
        `allow_missing_columns` accepts worse predictions.
        """
        return self._model().predict(X, allow_missing_columns)

    def recommend(
        self,
        users: Any = None,
        n: int = 10,
        items: Any = None,
        fallback: bool = False,
        allow_missing_columns: bool = False,
        *,
        history: Any = None,
    ) -> pd.DataFrame:
        """The best `n` new items for these users, or for all, and among `items` if given.

        With `fallback`, an unknown user gets the list of one with no history. A model that reads
        context refuses, unless `allow_missing_columns`. With `history`, rows as for `fit`, the
        lists are for its users or sessions.
        """
        return self._model().recommend(
            users, n, items, fallback, allow_missing_columns, history=history
        )

    def explain(self, user: Any, item: Any, allow_missing_columns: bool = False) -> pd.DataFrame:
        """Which of the user's items give this one its score in `recommend`, and by how much."""
        return self._model().explain(user, item, allow_missing_columns)

    def similar_items(self, item: Any, n: int = 10) -> pd.DataFrame:
        """The `n` items that are most like this one."""
        return self._model().similar_items(item, n)

    def user_factors(self) -> pd.DataFrame:
        """A row for each user's id: `bias`, and then the factors.

        A prediction, before clipping and any effects of time, is the user's and the item's bias
        plus the inner product of their factors.
        """
        return self._model().user_factors()

    def item_factors(self) -> pd.DataFrame:
        """A row for each item's id: `bias`, which includes the mean rating, then the factors."""
        return self._model().item_factors()

    def fold_in(self, X: Any, y: Any = None) -> Ensemble:
        """A model that also knows these users' ratings, with no training."""
        return self._model().fold_in(X, y)

    def save(self, path: str | Path, *, force: bool = False) -> None:
        """Write a model file for `svdstack.load`, which only its owner can read.

        A file that is no model file is replaced only with `force`.
        """
        self._model().save(path, force=force)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        """A pickle names a public model as `svdstack.<name>`, wherever its class is defined."""
        name = type(self).__name__
        if getattr(sys.modules["svdstack"], name, None) is type(self):
            return PublicName(name), (), self.__getstate__()
        return object.__reduce_ex__(self, protocol)

    def __getstate__(self) -> dict[str, object]:
        return {name: one for name, one in vars(self).items() if not isinstance(one, DefaultSeed)}

    def _encoded(
        self, X: Any, y: Any, tables: Mapping[str, Any], options: ReadOptions
    ) -> tuple[IdMap, IdMap, Dataset, Layout]:
        """Encode `fit`'s inputs. `tables` has the history and side tables; unused ones raise."""
        reader = "Content" if self.role is Role.RETRIEVER else "BayesianSVDPlusPlus"
        for name, table in tables.items():
            is_read = self.reads_history if name == "history" else self.reads_side_features
            if table is not None and not is_read:
                raise self._unused(name, "SVDPlusPlus" if name == "history" else reader)
        sides = tables["user_features"], tables["item_features"]
        return encode_training(X, y, tables["history"], *sides, options)

    def _unused(self, argument: str, reader: str) -> InputError:
        return InputError(
            f"{type(self).__name__} does not use {argument}=. Drop it, or take a model that does, "
            f"such as {reader}."
        )

    def _keep(self, model: Ensemble, X: Any) -> Self:
        self.model_ = model
        X = pd.DataFrame(X) if isinstance(X, Mapping) else X
        if isinstance(X, pd.DataFrame) and not all(type(name) is str for name in X):
            X = X.set_axis(range(X.shape[1]), axis=1)  # scikit-learn refuses a mix of names
        validate_data(self, X, skip_check_array=True)  # sets n_features_in_ and feature_names_in_
        return self

    def _model(self) -> Ensemble:
        check_is_fitted(self, "model_")
        return self.model_

    def _check_usable(self, data: Dataset) -> None:
        self.check_params()
        if reason := self.why_not(data):
            raise InputError(f"{type(self).__name__} cannot be used here: {reason}.")

    @contextmanager
    def _training(self) -> Iterator[Threads]:
        """Yield a fit's threads. An inner model's divergence is reported as this model's."""
        try:
            with one_blas_thread, Threads(usable_threads(self.n_jobs)) as threads:
                yield threads
        except DivergenceError:
            rate = getattr(self, "learning_rate", None)
            advice = (
                " on these ratings. Use another model."
                if rate is None
                else f": the learning rate is too high (learning_rate={rate:g}). Try a third of it."
            )
            raise DivergenceError(f"{type(self).__name__} diverged{advice}") from None


@with_settings
class RatingEstimator(RegressorMixin, Estimator):  # type: ignore[misc]
    """A model that predicts ratings: a scikit-learn regressor.

    Settings:
        early_stopping: Hold out some ratings, and keep the epoch that predicts them best.
        validation_fraction: The share of the ratings that early stopping holds out.
        n_iter_no_change: Early stopping ends after so many epochs without a gain.
    """

    early_stopping: bool = False
    validation_fraction: Share = 0.1
    n_iter_no_change: Count = 5

    role: ClassVar[Role] = Role.SCORER
    transposes_for_dual: ClassVar[bool] = True
    """Whether the dual's trainer gets transposed data. If not, it makes the dual itself."""

    @abstractmethod
    def trainer(self, data: Dataset, rng: np.random.Generator) -> Trainer: ...

    def train(
        self, data: Dataset, on_epoch: OnEpoch | None = None, metric: Metric = RMSE
    ) -> Scorer:
        self._check_usable(data)
        rng, bounds = np.random.default_rng(self.random_state), data.derived(summarise).scale
        stopper = _EarlyStopping(data, self, metric, rng) if self.early_stopping else None
        data = stopper.training if stopper else data
        data = winsorised(
            data if metric.scale == "linear" else data.derived(dataset_on, metric.scale)
        )

        with self._training() as threads:
            turned = self.dual and self.transposes_for_dual
            trainer = self.trainer(data.transposed() if turned else data, rng)

            def snapshot() -> Scorer:
                fitted = trainer.snapshot().transposed() if turned else trainer.snapshot()
                return (
                    fitted if metric.scale == "linear" else Rescaled(bounds, fitted, metric.scale)
                )

            for epoch in range(1, self.n_epochs + 1):
                trainer.advance(threads)
                if on_epoch:
                    on_epoch(epoch, self.n_epochs, snapshot)
                if stopper and epoch > self._warm_up() and stopper.is_done(snapshot()):
                    break
            return stopper.best if stopper else snapshot()

    def fit(
        self,
        X: Any,
        y: Any = None,
        history: Any = None,
        user_features: Any = None,
        item_features: Any = None,
        *,
        context: bool | str | Sequence[str] = True,
        rating_scale: tuple[float, float] | None = None,
    ) -> Self:
        """Learn from ratings `y` of the rows of `X`: user, item and optionally a time.

        `history` holds (user, item) pairs that were looked at. The features are a table with a
        column of ids, or a list of such. `context` and `rating_scale` are as for `run`. What
        this model cannot use is refused.
        """
        if not (isinstance(context, bool) or self.reads_context):
            raise self._unused("context", "BoostedTrees")
        options = ReadOptions(
            context=self.reads_context
            and (context if isinstance(context, bool | str) else tuple(context)),
            rating_scale=rating_scale,
        )
        tables = {
            "history": history,
            "user_features": user_features,
            "item_features": item_features,
        }
        users, items, data, layout = self._encoded(X, y, tables, options)
        if len(values := data.ratings.values) > 1 and not np.ptp(values):
            raise InputError(
                f"Every rating is {values[0]:g}, so this is implicit data: it tells what was seen, "
                "not how it was liked. Use a retriever, such as EASE or ALS."
            )
        members: dict[str, Fitted] = {type(self).__name__: self.train(data)}
        return self._keep(Ensemble(users, items, data.ratings, members, None, layout), X)

    def _warm_up(self) -> int:
        """How many epochs pass before a snapshot is fit to be the result."""
        return 0


class _EarlyStopping:
    """Watches a random part of the training ratings, which the trainer sees only as history."""

    def __init__(
        self, data: Dataset, settings: RatingEstimator, metric: Metric, rng: np.random.Generator
    ) -> None:
        self.evaluator, size = Evaluator(metric, data.ratings.values), len(data.ratings)
        if size < 2:
            raise InputError("Early stopping needs at least two ratings.")
        held_out = rng.permutation(size) < np.clip(
            round(size * settings.validation_fraction), 1, size - 1
        )
        self.validation = data.ratings.take(held_out)
        history = data.history.joined(data.history, self.validation.pairs)
        self.training = dataclasses.replace(
            data, ratings=data.ratings.take(~held_out), history=history
        )
        self.patience, self.stale, self.lowest = settings.n_iter_no_change, 0, np.inf

    def is_done(self, fitted: Scorer) -> bool:
        score = self.evaluator.score_estimates(
            self.validation.values, fitted.predict(self.validation.pairs)
        )
        loss = self.evaluator.info.loss(score)
        self.stale += 1
        if loss < self.lowest or self.lowest == np.inf:
            self.best, self.lowest, self.stale = fitted, loss, 0
        return self.stale >= self.patience


@cache
def _validators(model: type[Estimator]) -> dict[str, TypeAdapter[Any]]:
    hints = get_type_hints(model, include_extras=True)
    return {field.name: TypeAdapter(hints[field.name]) for field in dataclasses.fields(model)}
