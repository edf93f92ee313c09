"""What `--columns` and its like say that the columns hold."""

from collections.abc import Sequence

from svdstack.errors import InputError
from svdstack.io.formats.sheet import Sheet, shown
from svdstack.io.names import meant_by, plain
from svdstack.io.options import Role, columns_flag

MEANINGS = ("user", "item", "rating", "time", "user_item", "item_user", "id", "fold")
SUBMISSION_ROLES = ("sample", "submission", "solution")

Found = dict[str, int]


def _meaning(word: str, flag: str) -> str | None:
    word = word.strip().lower()
    if word in ("-", "_", "", "skip"):
        return None
    meaning = word if word in MEANINGS else meant_by(word)
    if not meaning:
        raise InputError(f"{flag}: {shown(word)} is not one of {', '.join(MEANINGS)} or -.")
    return "rating" if meaning == "prediction" else meaning


def listed_meanings(spec: str, flag: str) -> list[str | None]:
    meanings = [_meaning(word, flag) for word in spec.split(",")]
    for meaning in MEANINGS:
        if meanings.count(meaning) > 1:
            raise InputError(f"{flag} names the {meaning} twice.")
    return meanings


def positions_of(meanings: Sequence[str | None], columns: Sequence[int]) -> Found:
    return {meaning: at for meaning, at in zip(meanings, columns, strict=False) if meaning}


def by_position(sheet: Sheet, spec: str, flag: str) -> Found:
    meanings = listed_meanings(spec, flag)
    if len(meanings) > sheet.width:
        raise InputError(
            f"{flag} lists {len(meanings)} columns, but {sheet.name} has {sheet.width}."
        )
    return positions_of(meanings, range(sheet.width))


def given_names(spec: str | None, flag: str) -> dict[str, str]:
    if not spec or "=" not in spec:
        return {}
    parts = [part.partition("=") for part in spec.split(",")]
    if not all(name for _, _, name in parts):
        raise InputError(f"{flag}: give every column by name (user=NAME), or all by position.")
    return {plain(name): _meaning(word, flag) or "-" for word, _, name in parts}


def check_names_exist(sheet: Sheet, spec: str | None, role: Role) -> None:
    header = {plain(name) for name in sheet.header or ()}
    for name in given_names(spec, columns_flag(role)).keys() - header:
        has = shown(", ".join(sheet.header)) if sheet.header else "no header"
        raise InputError(f"{columns_flag(role)}: no column {name!r} in {sheet.name} ({has}).")
