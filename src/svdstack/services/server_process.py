"""The Prefect server that `server.py` starts.

Its arguments are the database, and any folder to remove when it ends. It prints its port at once.
The first line of its input is the token that clients must show. A second line stops it, and so
does the input's end.
"""

import gc
import os
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import BinaryIO

from svdstack.atomic import atomic_path
from svdstack.services.children import pipes_to_parent
from svdstack.services.environment import HOST
from svdstack.services.prefect_internals import create_app, create_tables

SECONDS_TO_STOP = 10.0


def main() -> None:
    listener = socket.create_server((HOST, 0))
    print(listener.getsockname()[1], flush=True)
    pipe, _ = pipes_to_parent()
    if token := pipe.readline().decode().strip():
        os.environ["PREFECT_SERVER_API_AUTH_STRING"] = token
    threading.Thread(target=_stop_with_parent, args=[pipe], daemon=True).start()
    gc.disable()  # The imports make no garbage, and looking for some slows them.
    import sqlalchemy.orm
    import uvicorn

    database = Path(sys.argv[1])
    if not database.exists():
        with atomic_path(database) as partial:
            create_tables(partial)
    app = create_app()
    sqlalchemy.orm.configure_mappers()  # now, while the parent is still importing
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="error", timeout_keep_alive=3600)
    uvicorn.Server(config).run([listener])


def _stop_with_parent(pipe: BinaryIO) -> None:
    pipe.readline()
    for folder in sys.argv[2:]:
        shutil.rmtree(folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_STOP)
    os._exit(1)


if __name__ == "__main__":
    main()
