"""What can be told of a library's SQLite file before that library opens it."""

import itertools
import os
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from svdstack.atomic import atomic_path
from svdstack.errors import InputError

SECONDS_FOR_A_LOCK = 5
_SIGNS_OF_DAMAGE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}


def connect(database: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(database, timeout=SECONDS_FOR_A_LOCK))


def is_damaged(database: Path, table: str) -> bool:
    """Or lacks that table, as an empty file does. Other trouble, such as a lock, is raised."""
    if not database.exists():
        return False
    try:
        with connect(database) as connection:
            connection.execute(f"SELECT count(*) FROM {table}")
            return bool(connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",))
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF not in _SIGNS_OF_DAMAGE:
            raise
        return True


def migrate_copy(database: Path, migrate: Callable[[Path], None]) -> Path:
    """On a copy, since a migration that stops half-way leaves a database that never opens.

    Gives the name under which the original is kept.
    """
    with atomic_path(database) as partial:
        with connect(database) as original, connect(partial) as copy:
            original.backup(copy)
        migrate(partial)
        with atomic_path(kept := unused_name(database, "backup")) as backup:
            backup.touch(0o600)
            shutil.copy(database, backup)
    return kept


def unused_name(database: Path, label: str) -> Path:
    paths = (database.with_stem(f"{database.stem}-{label}-{n}") for n in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def with_journals(database: Path) -> list[Path]:
    """Those that exist. SQLite would replay an old journal into a new file of the same name."""
    paths = (Path(f"{database}{ending}") for ending in ("-journal", "-wal", "-shm", ""))
    return [path for path in paths if path.exists()]


def sqlite_uri(path: Path, driver: str = "sqlite") -> str:
    """SQLAlchemy reads escapes in a path only from 2.1 on, so it is asked which form it takes."""
    plain = f"{driver}:///{path}"
    escaped = plain.replace("%", "%25").replace("?", "%3F")
    if escaped == plain:
        return plain
    from sqlalchemy import make_url

    for uri in (plain, escaped):
        if make_url(uri).database == str(path):
            return uri
    raise InputError(
        f'{path}: SQLAlchemy before 2.1 cannot open a path with a "?". Use another --workspace.'
    )
