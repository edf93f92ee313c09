"""Using a model file on other files: predictions, recommendations and new users' ratings.

Nothing here needs a workspace, Prefect, MLflow or Optuna.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from svdstack.errors import InputError
from svdstack.features.ids import UNKNOWN
from svdstack.features.ratings import Floats, Pairs
from svdstack.io.context import context_like
from svdstack.io.id_checks import check_ids
from svdstack.io.matching import match_rows
from svdstack.io.options import ReadOptions
from svdstack.io.required import NOTHING, ColumnCheck
from svdstack.io.submission import (
    YES_OR_NO,
    Scale,
    template_like,
    write_predictions,
)
from svdstack.io.table import (
    Table,
    check_columns_are_plausible,
    read_pairs_in_chunks,
    read_table,
)
from svdstack.io.writing import number_text
from svdstack.models.blend import Blend
from svdstack.models.list_blend import ListBlend
from svdstack.models.model_file import load
from svdstack.plurals import counted


@dataclass
class Counts:
    rows: int = 0
    cold_rows: int = 0
    """Those whose user or item has no rating in the model."""


def open_model(
    model_file: Path, ratings: Path | None, options: ReadOptions, say: Callable[[str], None]
) -> tuple[Blend, list[str] | None]:
    """The saved blend, with the users of any ratings file folded in, and those users."""
    try:
        blend = load(model_file)
    except InputError as error:
        if model_file.suffix == ".svdstack":
            raise
        raise InputError(f"{error} The model comes first, such as models/RUN.svdstack.") from error
    if ratings is None:
        return blend, None
    table = read_table(ratings, "train", _as_trained(options, blend), layout=blend.layout)
    table = table.with_zeros(blend.users, blend.items)
    check_columns_are_plausible(table)
    say(table.description)
    folded = blend.fold_in(table.pairs(blend.layout.names), table.ratings)
    say(f"Folded in {counted(len(table.users.categories), 'user')}.")
    if unknown := np.count_nonzero(blend.items.encode(table.items) == UNKNOWN):
        say(f"Left out {counted(unknown, 'rating')} of items that the model does not know.")
    return folded, list(table.users.unique())


def describe_model(model_file: Path) -> dict[str, Any]:
    blend, gives = load(model_file), {"mean": "ratings", "probability": "probabilities"}
    required = blend.required
    return {
        "kind": "model file",
        "gives": gives.get(blend.submits, f"{blend.submits}s"),
        "members": list(blend.members),
        "users": len(blend.users),
        "items": len(blend.items),
        "training_rows": len(blend.ratings),
        "scale": [float(blend.ratings.values.min()), float(blend.ratings.values.max())],
        "columns": ["user", "item", *["time"] * bool(required.time), *required.context],
        "bytes": model_file.stat().st_size,
    }


def _as_trained(options: ReadOptions, blend: Blend) -> ReadOptions:
    """After a run on interactions, new users' rows need no ratings either."""
    return replace(options, implicit=isinstance(blend, ListBlend))


def predict_file(
    blend: Blend,
    pairs: Path,
    out: Path,
    sample: Path | None,
    options: ReadOptions,
    say: Callable[[str], None],
) -> Counts:
    """Write what a run would submit for these pairs. Only the plain layout is streamed."""
    predictor = _Predictor(blend, options)
    if sample is None and not options.test_layout:
        chunks = read_pairs_in_chunks(pairs, options, blend.layout)
        if blend.needs_whole_users:
            chunks = iter([read_table(pairs, "test", options, layout=blend.layout)])
        write_predictions(
            predictor.predict(chunks),
            out,
            predictor.scale.spell if blend.submits == "level" else number_text,
        )
        return predictor.counts
    table = read_table(pairs, "test", options, layout=blend.layout)
    shape = table if sample is None else read_table(sample, "sample", options, table.names)
    rows = slice(None) if sample is None else match_rows(shape, table)
    ((_, predictions),) = predictor.predict([table])
    template = template_like(shape, predictor.scale, options)
    template.holding(blend.submits, predictor.scale).write(predictions[rows], out)
    return predictor.counts


class _Predictor:
    def __init__(self, blend: Blend, options: ReadOptions) -> None:
        if options.round_to_scale and blend.submits == "probability":
            raise InputError("This model gives probabilities. Drop --round-to-scale.")
        self._blend, self._options = blend, options
        self.scale = Scale.of(
            blend.ratings.values, rounded=options.round_to_scale, spellings=blend.layout.spellings
        )
        if isinstance(blend, ListBlend):
            self.scale = Scale(*blend.scale, (), YES_OR_NO.spellings)
        self.counts = Counts()
        rated = blend.ratings.pairs
        self._rated_users = _marks(rated.users, len(blend.users))
        self._rated_items = _marks(rated.items, len(blend.items))

    def predict(self, tables: Iterable[Table]) -> Iterator[tuple[Table, Floats]]:
        """The first chunk with a known id is checked, so that a file may start with new ones."""
        checked, table, layout = False, None, self._blend.layout
        allowed = self._options.allow_missing_columns
        columns = ColumnCheck(NOTHING if allowed else self._blend.required)
        for typed in tables:
            table = typed.with_zeros(self._blend.users, self._blend.items)
            users = self._blend.users.encode(table.users)
            items = self._blend.items.encode(table.items)
            if not checked and ((users != UNKNOWN) | (items != UNKNOWN)).any():
                self._check(table)
                checked = True
            self.counts.rows += len(table)
            warm = self._rated_users[users] & self._rated_items[items]
            self.counts.cold_rows += int(np.count_nonzero(~warm))
            context = context_like(table.further, layout, len(table))
            columns.add(table.times is not None, table.further, context)
            predictions = self._blend.predict_codes(Pairs(users, items, table.times, context))
            yield typed, self.scale.snap(predictions.astype(np.float32))
        if table and not checked:
            self._check(table)
        columns.finish()

    def _check(self, table: Table) -> None:
        said = bool(self._options.test_columns or self._options.columns)
        users, items = self._blend.users, self._blend.items
        check_ids(table, users, items, "--test-columns", trust_order=said or table.columns.certain)


def _marks(codes: NDArray[np.int32], n_codes: int) -> NDArray[np.bool_]:
    """Whether each code occurs, with a last entry for UNKNOWN to index."""
    marks = np.zeros(n_codes + 1, bool)
    marks[codes] = True
    return marks
