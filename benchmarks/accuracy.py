"""Test RMSE on the five competitions, and what each family of models adds to the blend.

python benchmarks/accuracy.py FOLDER [--preset best] [--seven] [--no-test-pairs] [--tasks ml-1m]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import svdstack
from svdstack.ensemble.stacker import fit_stacker
from svdstack.features.rating_statistics import meta_features
from svdstack.io.scoring import score_submission
from svdstack.metrics.metric import RMSE
from svdstack.tasks.task import make_task
from tasks import RATING_TASKS, files_of, print_header, print_row, solution_of

SEVEN = ["svd", "rsvd", "biased-svd", "asvd", "asvd-dual", "svdpp", "svdpp-dual"]
FAMILIES = {
    "the seven SGD models": SEVEN,
    "+ time-svdpp": ["time-svdpp"],
    "+ Bayesian": ["bayesian"],
    "+ neighbours": ["knn"],
    "+ autoencoder": ["autoencoder"],
}


def growing_blend(run) -> dict[str, float]:
    """The cross-validated RMSE of a plain ridge as each family joins, then of the weighted one."""
    holdout = make_task(run.competition(), RMSE).hold_out(run.folds())
    meta, truth = holdout.rows.gather(holdout.by_fold(meta_features)), holdout.rows.truth.values
    scores, prefixes = {}, []
    for family, names in FAMILIES.items():
        prefixes += names
        members = [member for member in run.models if member.name.startswith(tuple(prefixes))]
        columns = np.column_stack(
            [run.member_predictions(member).out_of_fold for member in members]
        )
        stacking = fit_stacker(
            columns, meta, truth, holdout.stacking_parts, holdout.bounds, RMSE, holdout.score
        )
        scores[family] = stacking.scores["plain_ridge"]
    scores["+ feature weights"] = stacking.scores["weighted_ridge"]
    return scores | {"+ boosted trees": run.cv_rmse}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--preset", default="default")
    parser.add_argument("--seven", action="store_true", help="only the seven SGD models")
    parser.add_argument("--no-test-pairs", action="store_true")
    parser.add_argument("--tasks", nargs="+", default=RATING_TASKS, choices=RATING_TASKS)
    parser.add_argument("--families", action="store_true", help="also the table of families")
    parser.add_argument("--workspace", help="keep the work here; times then leave out reused fits")
    options = parser.parse_args()

    print_header("task", "CV RMSE", "test RMSE", "seconds")
    families = {}
    for task in options.tasks:
        with tempfile.TemporaryDirectory() as scratch:
            run = svdstack.run(
                **files_of(options.folder, task),
                preset=options.preset,
                models=SEVEN if options.seven else None,
                test_pairs=not options.no_test_pairs,
                workspace=options.workspace or scratch,
            )
            score = score_submission(run.submission, solution_of(options.folder, task))
            timings = run.record.timings
            print_row(
                task,
                f"{run.cv_rmse:.4f}",
                f"{score.rmse:.4f}",
                f"{timings.total:.0f}",
            )
            if options.families:
                families[task] = growing_blend(run)
    if families:
        print_header("blend", *families)
        for step in next(iter(families.values())):
            print_row(step, *(f"{scores[step]:.4f}" for scores in families.values()))


if __name__ == "__main__":
    main()
