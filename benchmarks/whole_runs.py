"""Whole commands on MovieLens 1M, against one fit of Surprise's SVD++ and one of myFM.

python benchmarks/whole_runs.py FOLDER [--parts fast myfm]

Each command gets a new workspace, and its time includes start-up. Kernels are compiled beforehand.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd
from sklearn.metrics import root_mean_squared_error as rmse
from threadpoolctl import threadpool_limits

from measuring import cost_of, timed
from peers import Surprise, myfm_predictions
from svdstack import BayesianSVDPlusPlus
from svdstack.io.scoring import score_submission
from svdstack.storage.records import all_runs
from svdstack.storage.workspace import Workspace
from tasks import SVDSTACK, files_of, movielens_1m, print_header, print_row, solution_of


def run_preset(folder: Path, preset: str, workspace: str) -> tuple[float, float, str]:
    """(seconds, test RMSE, remarks)"""
    files = [f"--{role}={path}" for role, path in files_of(folder, "ml-1m").items()]
    cost = cost_of(
        SVDSTACK,
        "run",
        *files,
        "--preset",
        preset,
        "--workspace",
        workspace,
        stderr=subprocess.DEVNULL,
    )
    run = all_runs(Workspace.at(Path(workspace)))[-1]
    timings = run.record.timings
    # What the run cannot time itself, starting and ending Python, is counted as orchestration.
    orchestration = timings.orchestration + cost.seconds - timings.total
    remarks = (
        f"{timings.fits} fits, {orchestration / cost.seconds:.0%} orchestration, "
        f"{run.model_file.stat().st_size / 1e6:.0f} MB model file"
    )
    return (
        cost.seconds,
        score_submission(run.submission, solution_of(folder, "ml-1m")).rmse,
        remarks,
    )


def show(
    what: str, peer_seconds: float, seconds: float, score: float | None, remarks: str = ""
) -> None:
    print_row(
        what,
        f"{seconds:.1f}",
        f"{seconds / peer_seconds:.3f}",
        f"{score:.4f}" if score else "",
        remarks,
    )


def against_surprise(folder: Path, train: pd.DataFrame, test: pd.DataFrame) -> None:
    runs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as workspace:
            runs.append(run_preset(folder, "fast", workspace))
    peer = timed(Surprise(train, "SVDpp").fit, 20, 20, 1)  # its defaults
    show("Surprise SVD++, one default fit", peer, peer, None)
    show("`run --preset fast`, median of 3", peer, *sorted(runs)[1])


def against_myfm(folder: Path, train: pd.DataFrame, test: pd.DataFrame) -> None:
    pairs, asked = train[["user", "item"]], test[["user", "item"]]
    BayesianSVDPlusPlus(n_epochs=5).fit(pairs, train["rating"])  # compiles

    def ours():
        return BayesianSVDPlusPlus().fit(pairs, train["rating"], history=asked).predict(asked)

    peer = None
    for what, work in [
        ("myFM, rank 32, 300 sweeps, one thread", lambda: myfm_predictions(train, asked, 32, 300)),
        ("`bayesian-svdpp`, defaults, one thread", ours),
    ]:
        with threadpool_limits(1):
            start = time.perf_counter()
            predictions, seconds = work(), time.perf_counter() - start
        peer = peer or seconds
        show(what, peer, seconds, rmse(test["rating"], predictions))
    with tempfile.TemporaryDirectory() as workspace:
        show("`run --preset default`", peer, *run_preset(folder, "default", workspace))
        show("the same again", peer, *run_preset(folder, "default", workspace))


def main() -> None:
    parts = {"fast": against_surprise, "myfm": against_myfm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    options = parser.parse_args()
    print_header("what", "seconds", "÷ the peer", "test RMSE", "")
    for part in options.parts:
        parts[part](options.folder, *movielens_1m(options.folder))


if __name__ == "__main__":
    main()
