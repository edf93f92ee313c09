import pytest
import sqlalchemy

from svdstack.errors import InputError
from svdstack.services.sqlite_files import sqlite_uri


@pytest.mark.parametrize("name", ["plain", "100% é", "top%20ten", "a#b c", "why?"])
def test_a_database_is_opened_in_the_folder_that_was_named(tmp_path, name):
    database = tmp_path / name / "runs.db"
    database.parent.mkdir()
    if "?" in name and sqlalchemy.__version__.startswith("2.0."):
        with pytest.raises(InputError, match="another --workspace"):
            sqlite_uri(database)
        return
    engine = sqlalchemy.create_engine(sqlite_uri(database))
    engine.connect().close()
    engine.dispose()
    assert set(tmp_path.rglob("*")) == {database.parent, database}
