"""The wait for whole commands, side by side with a release that is taken from git.

python benchmarks/against_release.py FOLDER [--release dee946d] [--parts demo fast default]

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
from tasks import files_of, print_header, print_row, solution_of

ROOT = Path(__file__).resolve().parents[1]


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


def compare(what: str, sides: list[Side], workspaces: list[str], *arguments: object) -> None:
    rounds = [[side.seconds(name, *arguments) for side in sides] for name in workspaces]
    theirs, ours = (min(times) for times in zip(*rounds, strict=True))
    print_row(what, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}")


def run_of(folder: Path, task: str, *flags: str) -> list[str]:
    files = files_of(folder, task)
    return ["run", f"--train={files['train']}", f"--test={files['test']}", *flags]


def demo(folder: Path, sides: list[Side]) -> None:
    compare("the first `demo`, with no kernel compiled", sides, ["demo"], "demo")


def fast(folder: Path, sides: list[Side]) -> None:
    """The best of six, since a short command feels the machine's noise. The first compiles."""
    run = run_of(folder, "ml-100k", "--preset=fast")
    compare("`run --preset fast`, ml-100k", sides, list("abcdef"), *run)


def default(folder: Path, sides: list[Side]) -> None:
    run = run_of(folder, "ml-1m", "--name=first")
    compare("`run`, ml-1m", sides, ["default"], *run)
    submissions = (side.scratch / "default/submissions/first.csv" for side in sides)
    scores = [score_submission(path, solution_of(folder, "ml-1m")).rmse for path in submissions]
    print_row("its test RMSE", *(f"{score:.4f}" for score in scores), "")
    compare("the same again, which trains nothing", sides, ["default"], *run)


def main() -> None:
    parts = {part.__name__: part for part in (demo, fast, default)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", default="dee946d")
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        archive = subprocess.check_output(["git", "archive", options.release, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", name], input=archive, check=True)
        sides = [Side(home / "src", Path(name)) for home in (Path(name), ROOT)]
        print_header("seconds of", options.release, "now", "ratio")
        for part in (part for part in parts if part in options.parts):
            parts[part](options.folder, sides)


if __name__ == "__main__":
    main()
