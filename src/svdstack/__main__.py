"""Where the command starts. It imports next to nothing, so that Ctrl-C is clean from the first."""

import os
import signal
import sys


def main() -> None:
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    # A background job is started with the signal ignored, and stays so.
    listening = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if listening:
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))  # There is nothing to put away yet.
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
