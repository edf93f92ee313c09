"""The command's entry point. It handles Ctrl-C before any slow import, to show no traceback."""

import os
import signal
import sys


def main() -> None:
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    # A background job is started with SIGINT ignored, and should keep ignoring it.
    listening = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if listening:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))  # Nothing needs cleaning up yet.
    from svdstack.cli.main import main as command

    try:
        if listening:
            signal.signal(signal.SIGINT, interrupt)
        command()
    except (Exception, KeyboardInterrupt):
        # A library that is interrupted while it is imported may raise an error of its own.
        if not interrupted:
            raise
        sys.exit(130)


if __name__ == "__main__":
    main()
