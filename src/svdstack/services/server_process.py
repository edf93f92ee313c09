"""The Prefect server that `server.py` starts: `python -m` this, with a socket's descriptor."""

import gc
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

from svdstack.atomic import atomic_path

SECONDS_TO_STOP = 2.0


def main() -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    gc.disable()  # The imports make no garbage, and looking for some slows them.
    import sqlalchemy.orm
    import uvicorn
    from prefect.server.api.server import create_app

    database = Path(sys.argv[2])
    if not database.exists():
        _create_database(database)
    app = create_app(ephemeral=True)
    sqlalchemy.orm.configure_mappers()  # now, while the parent is still importing
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="error", timeout_keep_alive=3600)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])


def _stop_with_parent() -> None:
    """The parent holds the other end of standard input, which closes even on kill -9."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_STOP)
    os._exit(1)


def _create_database(path: Path) -> None:
    """Create the present tables directly: replaying Prefect's migrations takes seconds."""
    import sqlalchemy
    from prefect.server.database.orm_models import Base
    from sqlalchemy.schema import CreateTable

    with atomic_path(path) as partial:
        engine = sqlalchemy.create_engine(sqlalchemy.URL.create("sqlite", database=str(partial)))
        with engine.begin() as connection:
            connection.exec_driver_sql("PRAGMA synchronous = OFF")
            for table in Base.metadata.tables.values():
                connection.execute(CreateTable(table))
                # Not `create_all`, which fails where Prefect declares one index twice.
                for index in {index.name: index for index in table.indexes}.values():
                    index.create(connection)
        engine.dispose()


if __name__ == "__main__":
    main()
