"""Processes of our own that end when their parent does, however that happens.

The parent holds the other end of a child's standard input, which closes even on kill -9.
"""

import os
import subprocess
import sys
from typing import Any, BinaryIO


def start(module: str, *arguments: Any, **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        # With -P, a module in the user's folder cannot stand in for a library's.
        [sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # Ctrl-C is for the flow, and not for it. Each system heeds one of these.
        process_group=0,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        **options,
    )


def pipes_to_parent() -> tuple[BinaryIO, BinaryIO]:
    """In the child: its input and output, moved to where no library reads or prints.

    On Windows, loading a library hangs while another thread waits on standard input itself.
    """
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return pipes
