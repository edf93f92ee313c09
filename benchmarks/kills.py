"""Kill a run at random moments, resume it, and compare its submission with an unbroken run's.

    python benchmarks/kills.py --kills 20

Each kill gets a new workspace. The moments are spread over the whole run, from its first second.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from svdstack.data.synthetic import make_demo

SECONDS_FOR_CHILDREN = 5


def start(arguments: list[str], workspace: Path) -> subprocess.Popen[str]:
    where = ["--workspace", str(workspace), "--out", str(workspace / "submission.csv")]
    return subprocess.Popen(
        [sys.executable, "-m", "svdstack", "run", *arguments, *where],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(arguments: list[str], workspace: Path) -> bytes:
    process = start(arguments, workspace)
    _, errors = process.communicate()
    if process.returncode:
        sys.exit(f"The run in {workspace} failed:\n{errors}")
    return (workspace / "submission.csv").read_bytes()


def kill(process: subprocess.Popen[str], how: signal.Signals) -> int:
    """Returns how many of its children are still running a few seconds after it has ended."""
    os.killpg(process.pid, signal.SIGSTOP)  # so that it starts none while they are listed
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, how)
    os.killpg(process.pid, signal.SIGCONT)
    process.communicate()
    _, alive = psutil.wait_procs(children, timeout=SECONDS_FOR_CHILDREN)
    left = 0
    for child in alive:
        with suppress(psutil.NoSuchProcess):
            left += child.status() != psutil.STATUS_ZOMBIE
            child.kill()
    return left


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ctrl-c", action="store_true", help="send SIGINT, not SIGKILL")
    options = parser.parse_args()
    how = signal.SIGINT if options.ctrl_c else signal.SIGKILL
    rng, failures = random.Random(options.seed), 0

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        files = make_demo().write(folder)
        arguments = ["--train", str(files.train), "--test", str(files.test), "--folds", "3"]
        arguments += ["--models", "biased-svd,svdpp,asvd-dual", "--trials", "20"]
        expected = finish(arguments, folder / "unbroken")
        started = time.monotonic()  # of a second run, for which the kernels are compiled
        failures += finish(arguments, folder / "timed") != expected
        duration = time.monotonic() - started
        print(f"An unbroken run takes {duration:.1f} s.")
        print("killed at  exit status  cached files  processes left  submission")

        for number in range(options.kills):
            workspace = folder / f"killed-{number}"
            moment = duration * (number + rng.random()) / options.kills
            process, left = start(arguments, workspace), 0
            try:
                process.wait(moment)
            except subprocess.TimeoutExpired:
                left = kill(process, how)
            cached = len(list(workspace.glob("*/cache/*.fit")))
            same = finish(arguments, workspace) == expected
            failures += left > 0 or not same
            outcome = "the same" if same else "DIFFERENT"
            row = f"{moment:7.1f} s  {process.returncode:11}  {cached:12}  {left:14}  {outcome}"
            print(row, flush=True)
    print(f"{options.kills} kills, {failures} failures.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
