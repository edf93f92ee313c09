"""A `Mirror` in a process of its own, and the handle by which a run calls it.

Importing MLflow and opening its database take seconds, which another core can spend meanwhile.
"""

import gc
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from svdstack.services import children, environment
from svdstack.services.mirror import Mirror
from svdstack.services.mlflow_internals import load_database_code
from svdstack.storage.workspace import Workspace


class MirrorProcess:
    def __init__(self, workspace: Workspace, warn: Callable[[str], None]) -> None:
        self._warn = warn
        variables = environment.OFFLINE | environment.QUIET | os.environ
        self._process = children.start(__name__, workspace.root, env=variables)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """`method(mirror, *arguments)`, over there."""
        assert self._process.stdout
        try:
            _send(self._process.stdin, (method, arguments))
            while (answer := pickle.load(self._process.stdout))[0] == "warning":
                self._warn(answer[1])
        except (OSError, EOFError):
            raise OSError("The process that writes to MLflow has ended.") from None
        outcome, value = answer
        if outcome == "error":
            raise RuntimeError(value)
        return value

    def close(self) -> None:
        """Each write was complete when it was answered, so there is nothing to wait for."""
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


def _send(pipe: Any, message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _listen(pipe: BinaryIO, calls: queue.SimpleQueue[Any]) -> None:
    """On a thread of its own, so that no write goes on once the workspace's lock is free."""
    try:
        while True:
            calls.put(pickle.load(pipe))
    finally:
        os._exit(1)


def main() -> None:
    incoming, outgoing = children.pipes_to_parent()
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[incoming, calls], daemon=True).start()
    gc.set_threshold(100_000)  # The imports make no garbage, and looking for some slows them.
    load_database_code()
    mirror = Mirror(Workspace.at(sys.argv[1]), lambda text: _send(outgoing, ("warning", text)))
    while True:
        method, arguments = calls.get()
        try:
            answer = "value", method(mirror, *arguments)
        except Exception as error:  # As text, since not all of MLflow's errors can be unpickled.
            answer = "error", str(error) or type(error).__name__
        _send(outgoing, answer)


if __name__ == "__main__":
    main()
