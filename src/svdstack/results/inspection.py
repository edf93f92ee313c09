"""What is in a file, or in all of a competition's files, as they were understood."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from svdstack.arrays import Floats
from svdstack.data.ids import IdMap
from svdstack.data.interactions import Pairs
from svdstack.data.repeats import find_repeats
from svdstack.errors import InputError, counted
from svdstack.io.competition import Competition
from svdstack.io.names import is_id_name, is_list_name, meant_by
from svdstack.io.notes import TableRoles, explain
from svdstack.io.numeric_columns import moment_text
from svdstack.io.options import DEFAULT_OPTIONS, Purpose, ReadOptions
from svdstack.io.rating_checks import check_all_are_ratings
from svdstack.io.rows import read_keys, read_rows
from svdstack.io.schema import resolve
from svdstack.io.schema.roles import SIDES, Schema, check_names_exist, looks_like_grid
from svdstack.io.table import RawTable, TableSource, read_table
from svdstack.io.training_set import MIN_RATINGS, rated_rows

MAX_BARS = 21


@dataclass(frozen=True)
class Inspection:
    description: str
    rows: int
    """The training rows, or a test file's pairs. A repeated pair counts each time."""
    users: int
    items: int
    sparsity: float = 0
    """The share of the users x items matrix that is empty."""
    duplicates: int = 0
    """Rows that repeat an earlier row's pair."""
    history_rows: int = 0
    rating_min: float | None = None
    rating_max: float | None = None
    rating_mean: float | None = None
    histogram: dict[str, int] = field(default_factory=dict)
    has_time: bool = False
    first_time: str | None = None
    last_time: str | None = None
    notes: tuple[str, ...] = ()
    """What may be amiss, or for a whole competition what a run would say."""
    tables: tuple[TableRoles, ...] = ()
    """The role of every column in every table, and the reason for it."""


def inspect_file(source: TableSource, options: ReadOptions = DEFAULT_OPTIONS) -> Inspection:
    purpose: Purpose = "train" if options.train_ratings else "any"
    table = read_table(source, purpose, options)
    check_names_exist([table], options.columns, "--columns")
    if not options.columns and (schema := _about_one_side(table, options)):
        return _of_one_side(schema)
    try:
        schema = resolve(table, purpose, options)
    except InputError as error:
        if options.columns or not table.columns[0].is_unique or looks_like_grid(table):
            raise
        raise InputError(
            f"{table.name} has one row for each id in {table.title(0)}, so it looks like a file "
            "for --test, --sample-submission, --user-features or --item-features. Give it by that "
            f"flag, beside --train. If it holds pairs: {error}"
        ) from None
    found = read_rows(schema)
    rows = rated_rows(found, options.history_marker)
    users, items = (IdMap().extend(found.ids[side][rows])[1] for side in SIDES)
    pairs = Pairs(users, items, None if found.times is None else found.times[rows])
    values = None if found.ratings is None else found.ratings[rows]
    notes = _too_few(values)
    try:
        if found.ratings is not None:
            check_all_are_ratings(found.ratings, found.schema.table, options)
    except InputError as error:
        notes.append(f"A run would stop here. {error}")
    return _counted(
        pairs, values, len(found) - len(pairs), notes, [explain(schema, found.description)]
    )


def inspect_competition(data: Competition, tables: Sequence[TableRoles]) -> Inspection:
    """Describe a loaded competition. The counts are those of the rows that a run trains on."""
    own = data.without_history()
    pairs = replace(own.ratings.pairs, times=None) if data.timing == "order" else own.ratings.pairs
    said = {table.description for table in tables}
    notes = [note for note in data.notes if note not in said]
    return _counted(pairs, own.ratings.values, len(own.history), notes, tables)


def _counted(
    pairs: Pairs,
    values: Floats | None,
    n_history: int,
    notes: list[str],
    tables: Sequence[TableRoles],
) -> Inspection:
    repeated, starts = find_repeats(Pairs(pairs.users, pairs.items))
    duplicates, times = len(repeated) - len(starts), pairs.times
    n_users, n_items = int(pairs.users.max()) + 1, int(pairs.items.max()) + 1
    return Inspection(
        description=tables[0].description,
        rows=len(pairs),
        users=n_users,
        items=n_items,
        sparsity=1 - (len(pairs) - duplicates) / (n_users * n_items),
        duplicates=duplicates,
        history_rows=n_history,
        # Through text, so that the float32 nearest to 0.1 is shown as 0.1.
        rating_min=None if values is None else float(str(values.min())),
        rating_max=None if values is None else float(str(values.max())),
        rating_mean=None if values is None else float(values.mean(dtype=np.float64)),
        histogram={} if values is None else _histogram(values),
        has_time=times is not None,
        first_time=None if times is None else moment_text(times.min()),
        last_time=None if times is None else moment_text(times.max()),
        notes=tuple(notes),
        tables=tuple(tables),
    )


def _about_one_side(table: RawTable, options: ReadOptions) -> Schema | None:
    """The schema of a list of users or of a side table, if the table is one."""
    names = () if looks_like_grid(table) else table.header or ()
    keys = [
        at
        for at, name in enumerate(names)
        if meant_by(name) in SIDES and table.columns[at].is_unique
    ]
    side = meant_by(names[keys[0]]) if keys else "user"
    if not keys and not (table.width == 1 and table.columns[0].holds_numbers):
        return None
    others = [name for at, name in enumerate(names) if keys and at != keys[0]]
    if any(table.columns[at].is_list and meant_by(name) for at, name in enumerate(names)):
        return None
    if any(meant_by(name) in ({*SIDES, "user_item", "id"} - {side}) for name in others) or (
        side == "user"
        and any(is_id_name(n) or is_list_name(n) or meant_by(n) == "prediction" for n in others)
    ):
        return None
    schema = Schema(table, "user features" if side == "user" else "item features", options)
    schema.assign(keys[0] if keys else 0, side, "its name" if keys else "the only column")
    for at in schema.free():
        schema.assign(at, "feature", f"it describes the {side}")
    return schema


def _of_one_side(schema: Schema) -> Inspection:
    ((side, ids),) = read_keys(schema).items()
    table, n_ids, n_more = schema.table, len(ids.categories), len(schema.all_of("feature"))
    what = f"{counted(n_ids, side)}" + " to list for, as --test" * (side == "user")
    if n_more:
        more = counted(n_more, "further column")
        what = f"a table about {counted(n_ids, side)} with {more}, for --{side}-features"
    said = f"{table.name}: {table.stream.form}; {what}"
    users, items = (n_ids if side == one else 0 for one in SIDES)
    return Inspection(said, len(table), users, items, tables=(explain(schema, said),))


def _too_few(values: Floats | None) -> list[str]:
    if values is None or len(values) >= MIN_RATINGS:
        return []
    return [f"This can be a test file, but training needs {MIN_RATINGS} ratings."]


def _histogram(values: Floats) -> dict[str, int]:
    distinct, counts = np.unique(values, return_counts=True)
    labels = [np.format_float_positional(value, trim="-") for value in distinct[:MAX_BARS]]
    if len(distinct) > MAX_BARS:
        counts, edges = np.histogram(distinct.astype(float), 10, weights=counts)
        labels = [f"{edges[bar]:.7g} to {edges[bar + 1]:.7g}" for bar in range(10)]
    return dict(zip(labels, counts.tolist(), strict=True))
