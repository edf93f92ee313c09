"""Trouble with Optuna's database is named for what it is, and loses no study."""

import sqlite3
from contextlib import closing

import optuna
import pytest

from svdstack import InputError
from svdstack.storage.workspace import Workspace
from svdstack.tuning import studies


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(studies, "SECONDS_FOR_A_LOCK", 0.05)
    with studies.open_storage(workspace := Workspace.at(tmp_path)) as storage:
        optuna.create_study(storage=storage, study_name="kept")
    return workspace


@pytest.fixture
def other_program(home):
    with closing(sqlite3.connect(home.mlruns / "optuna.db", isolation_level=None)) as connection:
        yield connection


def names(workspace):
    with studies.open_storage(workspace) as storage:
        return optuna.get_all_study_names(storage)


def test_a_lock_is_not_called_damage(home, other_program):
    other_program.execute("BEGIN EXCLUSIVE")
    with pytest.raises(InputError, match="Another program has locked"):
        names(home)
    other_program.execute("ROLLBACK")
    assert names(home) == ["kept"]


def test_nor_is_one_that_begins_during_the_tuning(home, other_program):
    def tune():
        with studies.open_storage(home) as storage:
            other_program.execute("BEGIN IMMEDIATE")
            optuna.create_study(storage=storage)

    with pytest.raises(InputError, match="Another program has locked"):
        tune()


def test_a_newer_schema_is_refused_and_left_alone(home, other_program):
    other_program.execute("UPDATE alembic_version SET version_num = 'v99'")
    before = (home.mlruns / "optuna.db").read_bytes()
    with pytest.raises(InputError, match="A newer Optuna"):
        names(home)
    assert (home.mlruns / "optuna.db").read_bytes() == before


def test_an_older_schema_is_migrated_with_a_backup(home, other_program):
    other_program.execute("DROP INDEX ix_trials_study_id")
    other_program.execute("UPDATE alembic_version SET version_num = 'v3.0.0.d'")
    before = (home.mlruns / "optuna.db").read_bytes()
    assert names(home) == ["kept"]
    assert (home.mlruns / "optuna-backup-1.db").read_bytes() == before


def test_damage_is_called_damage(home):
    (home.mlruns / "optuna.db").write_bytes(b"Not a database. " * 1000)
    with pytest.raises(InputError, match="is damaged"):
        names(home)
