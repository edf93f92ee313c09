"""What `--columns` and its like say that the columns hold."""

from collections.abc import Sequence

from svdstack.errors import InputError
from svdstack.io.formats.stream import shown
from svdstack.io.names import is_index_name, meant_by, plain
from svdstack.io.options import ReadOptions, columns_flag, given_columns
from svdstack.io.schema.roles import MEANINGS, UNUSED, Schema
from svdstack.io.table import Table


def by_position(schema: Schema) -> bool:
    """Give the roles that the table's own flag lists, if it lists any."""
    table, flag = schema.table, columns_flag(schema.purpose)
    spec = given_columns(schema.options, schema.purpose)
    if not spec or "=" in spec:
        return False
    meanings = [_meaning(word, flag) for word in spec.split(",")]
    for meaning in MEANINGS:
        if meanings.count(meaning) > 1:
            raise InputError(f"{flag} names the {meaning} twice.")
    if len(meanings) > table.width:
        raise InputError(
            f"{flag} lists {len(meanings)} columns, but {table.name} has {table.width}."
        )
    has_index = bool(table.header) and is_index_name(schema.name_of(0))
    skipped = has_index and len(meanings) < table.width and meanings[0] not in (UNUSED, "id")
    if plain(spec.split(",")[-1]) == "items":
        meanings += ["item"] * (table.width - skipped - len(meanings))
    for at, meaning in enumerate(meanings, skipped):
        schema.give(at, meaning, flag)
    return True


def given_names(spec: str | None, flag: str) -> dict[str, str]:
    if not spec or "=" not in spec:
        return {}
    parts = [part.partition("=") for part in spec.split(",")]
    if not all(name for _, _, name in parts):
        raise InputError(f"{flag}: give every column by name (user=NAME), or all by position.")
    return {plain(name): _meaning(word, flag) for word, _, name in parts}


def spellings_of(name: str) -> tuple[str, str]:
    """A flag may call the column `events.item` by either part's name."""
    return plain(name), plain(name.rpartition(".")[2])


def check_names_exist(tables: Sequence[Table], spec: str | None, flag: str) -> None:
    names = {one for table in tables for name in table.header or () for one in spellings_of(name)}
    for name in given_names(spec, flag).keys() - names:
        has = shown(", ".join(tables[0].header)) if tables[0].header else "no header"
        raise InputError(f"{flag}: no column {name!r} in {tables[0].name} ({has}).")


def names_in_flags(schema: Schema) -> dict[str, tuple[str, str]]:
    """Each name's meaning, and the flag that gives it. Those of --columns hold in every file."""
    options: ReadOptions = schema.options
    own = columns_flag(schema.purpose), given_columns(options, schema.purpose)
    if own[0] != "--columns":
        check_names_exist([schema.table], own[1], own[0])
    names = {plain(name): ("context", "--context") for name in options.context_names or ()}
    for flag, spec in (("--columns", options.columns), own):
        names |= {name: (meaning, flag) for name, meaning in given_names(spec, flag).items()}
    return names


def _meaning(word: str, flag: str) -> str:
    word = word.strip().lower()
    if word in ("-", "_", "", "skip"):
        return UNUSED
    meaning = word if word in MEANINGS else meant_by(word)
    if not meaning:
        raise InputError(f"{flag}: {shown(word)} is not one of {', '.join(MEANINGS)} or -.")
    return "rating" if meaning == "prediction" else meaning
