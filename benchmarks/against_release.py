"""The wait for whole commands, side by side with a release that is taken from git.

python benchmarks/against_release.py FOLDER [--release 09c3819] [--tasks ml-100k gowalla]

The two take turns. Each command has a new workspace, and its time includes start-up.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import cost_of
from svdstack.io.scoring import score_submission
from svdstack.metrics.registry import find_metric
from tasks import flags_for, print_header, print_row, solution_of

ROOT = Path(__file__).resolve().parents[1]
METRICS = {"ml-100k": "rmse", "ml-1m": "rmse", "gowalla": "ndcg@20"}


class Side:
    """A version of svdstack, whose kernel cache starts empty."""

    def __init__(self, source: Path, scratch: Path) -> None:
        compileall.compile_dir(source, quiet=1)
        self.scratch = Path(tempfile.mkdtemp(dir=scratch))
        own = {"PYTHONPATH": str(source), "NUMBA_CACHE_DIR": str(self.scratch / "kernels")}
        self.options = {"env": os.environ | own, "stderr": subprocess.DEVNULL}

    def seconds(self, workspace: str, *arguments: object) -> float:
        where = f"--workspace={self.scratch / workspace}"
        return cost_of(sys.executable, "-m", "svdstack", *arguments, where, **self.options).seconds


def compare(what: str, sides: list[Side], name: str, *arguments: object) -> None:
    theirs, ours = (side.seconds(name, *arguments) for side in sides)
    print_row(what, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}")


def compare_runs(folder: Path, task: str, sides: list[Side]) -> None:
    metric = METRICS[task]
    run = "run", *flags_for(folder, task), f"--metric={metric}", "--name=timed"
    compare(f"`run`, {task}", sides, task, *run)
    submissions = (side.scratch / task / "submissions/timed.csv" for side in sides)
    solution, measure = solution_of(folder, task), find_metric(metric)
    scores = [score_submission(path, solution, metric=measure).score for path in submissions]
    print_row(f"its test {metric}", *(f"{score:.5f}" for score in scores), "")


def compile_kernels(side: Side) -> None:
    """Run the default preset on small data, so that the timed runs have little left to compile."""
    folder = side.scratch / "demo/features/svdstack-demo"
    files = [f"--{role}={folder / role}.csv" for role in ("train", "test")]
    for metric in ("--metric=rmse", "--metric=ndcg@20 --liked-from=4 --split=random"):
        side.seconds("compiling", "run", *files, *metric.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", default="09c3819")
    parser.add_argument("--tasks", nargs="*", default=list(METRICS), choices=list(METRICS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        archive = subprocess.check_output(["git", "archive", options.release, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", name], input=archive, check=True)
        sides = [Side(home / "src", Path(name)) for home in (Path(name), ROOT)]
        print_header("seconds of", options.release, "now", "ratio")
        compare("the first `demo`, with no kernel compiled", sides, "demo", "demo")
        for side in sides if options.tasks else ():
            compile_kernels(side)
        for task in options.tasks:
            compare_runs(options.folder, task, sides)


if __name__ == "__main__":
    main()
