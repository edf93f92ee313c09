"""Time and peak memory of a call or a command."""

import contextlib
import subprocess
import time
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


def timed(work, *args) -> float:
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def stolen_share(since) -> float:
    """The share of working time since `psutil.cpu_times()` that a virtual machine's host took."""
    spent = {name: now - getattr(since, name) for name, now in psutil.cpu_times()._asdict().items()}
    return spent.get("steal", 0) / (sum(spent.values()) - spent["idle"])


def cost_of(*command: object, **options) -> Cost:
    """Memory is resident memory, summed over the command's processes, 20 times a second."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **options)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{command} ended with status {process.returncode}.")
    return Cost(time.perf_counter() - start, peak / 1e6)
