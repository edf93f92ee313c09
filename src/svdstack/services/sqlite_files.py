"""What can be told of a library's SQLite file before that library opens it."""

import sqlite3
from contextlib import closing
from pathlib import Path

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


def with_journals(database: Path) -> list[Path]:
    """Those that exist. SQLite would replay an old journal into a new file of the same name."""
    paths = (Path(f"{database}{ending}") for ending in ("-journal", "-wal", "-shm", ""))
    return [path for path in paths if path.exists()]
