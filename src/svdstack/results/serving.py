"""Using a model file on other files: predictions, recommendations and new users' ratings.

Nothing here needs a workspace, Prefect, MLflow or Optuna.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from svdstack.arrays import Floats
from svdstack.data.ids import UNKNOWN
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.retrieval import GroupScores
from svdstack.errors import InputError, counted
from svdstack.io.context_checks import NONE_REQUIRED, ColumnCheck
from svdstack.io.estimator_input import pairs_of
from svdstack.io.formats import Text
from svdstack.io.options import ReadOptions
from svdstack.io.order_layouts import order_template
from svdstack.io.rows import ParsedRows, are_some_known, check_some_are_known, read_rows
from svdstack.io.schema import resolve
from svdstack.io.schema.roles import Schema
from svdstack.io.submission import YES_OR_NO, RatingScale, plain_template
from svdstack.io.table import read_in_chunks, read_table
from svdstack.io.test_set import as_submitted, read_test
from svdstack.io.writing import Template, format_of, write_in_parts
from svdstack.storage.model_file import load


@dataclass
class PredictionCounts:
    rows: int = 0
    cold_rows: int = 0
    """The rows whose user or item had no rating in training."""


def open_model(
    model_file: Path, ratings: Path | None, options: ReadOptions, say: Callable[[str], None]
) -> tuple[Ensemble, list[str] | None]:
    """Load a model file and fold in any `ratings`. Return the model and the users folded in."""
    try:
        ensemble = load(model_file)
    except InputError as error:
        if model_file.suffix == ".svdstack":
            raise
        raise InputError(f"{error} The model comes first, such as models/RUN.svdstack.") from error
    if ratings is None:
        return ensemble, None
    options = _as_trained(options, ensemble)
    schema = resolve(read_table(ratings, "train", options), "train", options, ensemble.known)
    table = read_rows(schema, ensemble.known)
    say(table.description)
    folded = ensemble.fold_in(_as_frame(table, ensemble), table.ratings)
    say(f"Folded in {counted(len(table.users.categories), 'user')}.")
    if unknown := np.count_nonzero(ensemble.items.encode(table.items) == UNKNOWN):
        say(f"Left out {counted(unknown, 'rating')} of items that the model does not know.")
    return folded, list(table.users.unique())


def read_history(
    model: Ensemble, path: Path, options: ReadOptions, say: Callable[[str], None]
) -> pd.DataFrame:
    """A file of histories, as `recommend` takes them."""
    options = _as_trained(options, model)
    schema = resolve(read_table(path, "history", options), "history", options, model.known)
    rows = read_rows(schema, model.known)
    say(rows.description)
    frame = _as_frame(rows, model)
    return frame if rows.ratings is None or rows.events else frame.assign(rating=rows.ratings)


def _as_frame(rows: ParsedRows, model: Ensemble) -> pd.DataFrame:
    """The rows as an estimator takes them, under the model's names."""
    first: list[Any] = [rows.users, rows.items]
    first += [] if rows.times is None else [pd.to_datetime(rows.times, unit="s")]
    further = {name: np.asarray(column.text) for name, column in rows.context.items()}
    if (events := rows.schema.cells("event")) is not None:
        further[model.layout.event or "event"] = np.asarray(events.categorical())
    return pd.DataFrame(dict(zip(model.column_names, first, strict=False)) | further)


def describe_model(model_file: Path) -> dict[str, Any]:
    ensemble, gives = load(model_file), {"mean": "ratings", "probability": "probabilities"}
    required, kind = ensemble.required, ensemble.submits
    return {
        "kind": "model file",
        "gives": "orders" if ensemble.orders_groups else gives.get(kind, f"{kind}s"),
        "members": list(ensemble.members),
        "users": len(ensemble.users),
        "items": len(ensemble.items),
        "training_rows": len(ensemble.ratings),
        "scale": [float(ensemble.ratings.values.min()), float(ensemble.ratings.values.max())],
        "columns": ["user", "item", *["time"] * bool(required.time), *required.context],
        "bytes": model_file.stat().st_size,
    }


def _as_trained(options: ReadOptions, ensemble: Ensemble) -> ReadOptions:
    """Read the rows as interactions if the model was trained on interactions."""
    return replace(options, implicit=ensemble.implicit is not None)


def predict_file(
    ensemble: Ensemble,
    pairs: Path,
    out: Path,
    sample: Path | None,
    options: ReadOptions,
    history: pd.DataFrame | None = None,
) -> PredictionCounts:
    """Write what a run would submit for these pairs. Plain text is written chunk by chunk."""
    options = _as_trained(options, ensemble)
    options = replace(options, ignore_times=options.ignore_times or ensemble.layout.moment is None)
    if ensemble.orders_groups:
        return _order_file(ensemble, pairs, out, sample, options, history)
    if history is not None:
        raise InputError(
            "--history is for a model that was trained on --candidates. Try --ratings."
        )
    predictor = _Predictor(ensemble, options)
    scale, is_text = predictor.scale, format_of(out) in ("text", None)
    if is_text and not (sample or options.test_layout or ensemble.needs_whole_users):
        write_in_parts(predictor.in_chunks(pairs), out)
        return predictor.counts
    test = read_table(pairs, "test", options)
    shape = read_table(sample, "sample", options) if sample else None
    rows, order, template, _ = read_test(test, shape, ensemble.known, scale, options)
    template.text.check_path(out)
    predictions = predictor.predict(rows)[order]
    predictor.columns.finish()
    template.holding(ensemble.submits, scale).write(predictions, out)
    return predictor.counts


def _order_file(
    model: Ensemble,
    candidates: Path,
    out: Path,
    sample: Path | None,
    options: ReadOptions,
    history: pd.DataFrame | None,
) -> PredictionCounts:
    assert isinstance(model.retrieval, GroupScores)
    schema = resolve(read_table(candidates, "test", options), "test", options, model.known)
    given, scores = model.score_candidates(schema, history, options.allow_missing_columns)
    shape = read_table(sample, "sample", options) if sample else None
    order_template(given, shape, model.retrieval.length)[0].write(scores, out)
    pairs, trained = given.pairs, model.ratings.pairs
    is_warm = np.isin(pairs.users, trained.users) & np.isin(pairs.items, trained.items)
    return PredictionCounts(len(pairs), int(np.count_nonzero(~is_warm)))


class _Predictor:
    """Predicts rows that were read from a file, and counts and checks them on the way."""

    def __init__(self, ensemble: Ensemble, options: ReadOptions) -> None:
        if options.round_to_scale and ensemble.submits == "probability":
            raise InputError("This model gives probabilities. Drop --round-to-scale.")
        self._model, self._options = ensemble, options
        self.scale = RatingScale.of(
            ensemble.ratings.values,
            rounded=options.round_to_scale,
            spellings=ensemble.layout.spellings,
        )
        if options.implicit:
            self.scale = RatingScale(*ensemble.scale, (), YES_OR_NO.spellings)
        self.counts = PredictionCounts()
        rated = ensemble.ratings.pairs
        self._rated_users = _occurs(rated.users, len(ensemble.users))
        self._rated_items = _occurs(rated.items, len(ensemble.items))
        self.columns = ColumnCheck(
            NONE_REQUIRED if options.allow_missing_columns else ensemble.required
        )

    def in_chunks(self, pairs: Path) -> Iterator[tuple[Template, Text]]:
        """Predict a file chunk by chunk, giving every chunk the first one's column roles.

        A file may start with new users and items, so unknown ids are refused only at its end.
        """
        known, options, some_known = self._model.known, self._options, False
        schema: Schema | None = None
        for table in read_in_chunks(pairs, "test", options):
            if schema and (schema.table.header == table.header or not table.header):
                schema = replace(schema, table=replace(table, header=schema.table.header))
            else:
                schema = resolve(table, "test", options, known)
            rows = read_rows(schema, known)
            template = plain_template(*as_submitted(rows), self.scale)
            template = template.holding(self._model.submits, self.scale)
            yield template.text, template.texts(self.predict(rows))
            some_known = some_known or are_some_known(rows, known)
        if not some_known:
            check_some_are_known(rows, known)
        self.columns.finish()

    def predict(self, rows: ParsedRows) -> Floats:
        users, items = self._model.users.encode(rows.users), self._model.items.encode(rows.items)
        self.counts.rows += len(rows)
        warm = self._rated_users[users] & self._rated_items[items]
        self.counts.cold_rows += int(np.count_nonzero(~warm))
        pairs = pairs_of(rows, users, items, self._model.known)
        self.columns.add(rows.times is not None, rows.context, pairs.context)
        return self._model.predict_codes(pairs).astype(np.float32)


def _occurs(codes: NDArray[np.int32], n_codes: int) -> NDArray[np.bool_]:
    """Whether each code occurs, with a final False for UNKNOWN (-1) to index."""
    occurs = np.zeros(n_codes + 1, bool)
    occurs[codes] = True
    return occurs
