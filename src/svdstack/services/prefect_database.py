"""The private Prefect server's database. Nothing is resumed from it, so it can be replaced."""

import sqlite3
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import psutil

from svdstack.services.prefect_internals import RUNS_TABLE
from svdstack.services.sqlite_files import connect, is_damaged, with_journals

# Prefect insists on SQLite's write-ahead log, whose shared memory these cannot be trusted with.
_REMOTE = ("9p", "afs", "beegfs", "ceph", "cifs", "fuse.", "gpfs", "lustre", "nfs", "smb", "vboxsf")


def usable_database(home: Path, say: Callable[[str], None]) -> Path | None:
    """A sound database, or the place for a new one. None if this folder cannot have either."""
    if _file_system(home).startswith(_REMOTE):
        return None
    database = home / version("prefect") / "prefect.db"  # so that none ever needs migrating
    try:
        if is_damaged(database, RUNS_TABLE):
            say(f"{database} was damaged, and is replaced. It held only the history of the flows.")
            database.unlink()
        if database.exists():
            with connect(database) as connection:  # A write, which a lock would make fail.
                connection.execute("PRAGMA user_version = 0")
        else:
            for journal in with_journals(database):
                journal.unlink()
    except (sqlite3.Error, OSError) as error:
        say(f"{database} cannot be used ({error}), so Prefect keeps no history of this run.")
        return None
    return database


def _file_system(folder: Path) -> str:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((kinds[path] for path in (folder, *folder.parents) if path in kinds), "")
