"""The size of three runs' model files, and how long the list models take for one top 10.

python benchmarks/serving.py FOLDER WORKSPACE

A run that the workspace already has is not made again. Times are processor time, on one thread.
"""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import svdstack
from tasks import SVDSTACK, flags_for, print_header, print_row

RUNS = {
    "polimi-2023": "--metric=map@10",
    "gowalla": "--metric=ndcg@20",
    "event-rec": "--metric=auc --columns=item=event,rating=interested",
}
N_REQUESTS = 200


def model_file(folder: Path, workspace: Path, task: str) -> Path:
    if not (path := workspace / "models" / f"{task}.svdstack").exists():
        files = [flag.replace("--candidates=", "--test=") for flag in flags_for(folder, task)]
        flags = [*RUNS[task].split(), "--preset=fast", f"--workspace={workspace}", f"--name={task}"]
        subprocess.run([SVDSTACK, "run", *files, *flags], check=True, capture_output=True)
    return path


def milliseconds(ask, requests) -> str:
    """The median and the 95th percentile. The first request, which builds indexes, is left out."""
    times = []
    for request in requests:
        start = time.thread_time()
        ask(request)
        times.append(1000 * (time.thread_time() - start))
    return "{:.1f}, {:.1f}".format(*np.percentile(times[1:], [50, 95]))


def latencies(model) -> list[str]:
    """For random users, and for their histories under ids that the model does not know."""
    pairs = model.ratings.pairs
    users = np.random.default_rng(0).choice(np.unique(pairs.users), 1 + N_REQUESTS, replace=False)
    histories = [
        pd.DataFrame(
            {"user": f"new {n}", "item": model.items.decode(pairs.items[pairs.users == n])}
        )
        for n in users
    ]
    return [
        milliseconds(model.recommend, model.users.decode(users)),
        milliseconds(lambda history: model.recommend(history=history), histories),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workspace", type=Path)
    options = parser.parse_args()
    load = svdstack.load  # Importing is not part of loading.
    print_header("task", "MB", "loading, s", "a user, ms", "a new history, ms")
    for task in RUNS:
        path = model_file(options.folder, options.workspace, task)
        with threadpool_limits(1):
            load(path)  # Nor is compiling.
            start = time.thread_time()
            model = load(path)
            seconds = time.thread_time() - start
            times = latencies(model) if model.submits == "list" else ["", ""]
        print_row(task, f"{path.stat().st_size / 1e6:.1f}", f"{seconds:.1f}", *times)


if __name__ == "__main__":
    main()
