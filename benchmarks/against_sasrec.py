"""Our score on next items against RecTools' SASRec, which gets at least four times as long.

python benchmarks/against_sasrec.py FOLDER PYTHON

PYTHON is the interpreter of an environment with `rectools[torch]`, which needs an older NumPy.
Both get one thread, and their seconds are the processor's. The peer's score is that of its best
epoch on the test, which favours it.
"""

import argparse
import resource
import subprocess
import tempfile
from pathlib import Path

from svdstack.io.scoring import score_submission
from svdstack.metrics.registry import find_metric
from tasks import SVDSTACK, files_of, flags_for, print_header, print_row, solution_of

# Our preset, and the peer's window, dropout and loss. The paper drops more on sparse data, and a
# full softmax over beauty's items takes minutes for an epoch.
CASES = {
    "beauty": ("fast", 20, 0.5, "sampled_softmax"),
    "ml-1m-next": ("default", 100, 0.2, "softmax"),
}
FEWEST_SECONDS = 400


def children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def compare(folder: Path, task: str, python: Path, scratch: Path) -> None:
    (preset, *settings), files = CASES[task], files_of(folder, task)
    flags = flags_for(folder, task)
    flags += ["--metric=ndcg@10", "--split=next", "--in-order", "--threads=1", f"--preset={preset}"]
    start, out, solution = children_seconds(), scratch / "lists.csv", solution_of(folder, task)
    command = [SVDSTACK, "run", *flags, f"--workspace={scratch}", f"--out={out}"]
    subprocess.run(command, check=True, capture_output=True)
    seconds = children_seconds() - start
    score = score_submission(out, solution, metric=find_metric("ndcg@10")).score

    script, allowed = (
        Path(__file__).with_name("rectools_sasrec.py"),
        max(4 * seconds, FEWEST_SECONDS),
    )
    command = [python, script, files["train"], solution, *map(str, (allowed, *settings))]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    epochs = [tuple(map(float, line.split())) for line in lines]
    reached, best = max(epochs, key=lambda epoch: epoch[1])
    theirs = f"{best:.4f}", f"{reached:.0f}", f"{epochs[-1][0]:.0f} ({len(epochs)} epochs)"
    print_row(task, preset, f"{score:.4f}", f"{seconds:.0f}", *theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("python", type=Path)
    options = parser.parse_args()
    print_header("task", "preset", "NDCG@10", "seconds", "SASRec's", "seconds to it", "in all")
    for task in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options.folder, task, options.python, Path(scratch))


if __name__ == "__main__":
    main()
