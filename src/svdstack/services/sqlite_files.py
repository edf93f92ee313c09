"""Checking and migrating the SQLite files of Prefect, MLflow and Optuna."""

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
    """Whether the file is corrupt or lacks this table. Other errors, such as a lock, are raised."""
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
    """Migrate a copy and swap it in, since an interrupted migration ruins a database.

    Return the path at which the original is kept.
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
    """The database's files that exist. SQLite would replay a stale journal into a new database."""
    paths = (Path(f"{database}{ending}") for ending in ("-journal", "-wal", "-shm", ""))
    return [path for path in paths if path.exists()]


def sqlite_uri(path: Path, driver: str = "sqlite") -> str:
    """The file's address for SQLAlchemy, which reads escapes in a path only from version 2.1."""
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
