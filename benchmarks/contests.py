"""Test scores, time and memory beyond plain ratings: labels, context, lists, sequences, groups.

python benchmarks/contests.py FOLDER [--preset best] [--cases frappe gowalla]
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from measuring import cost_of
from svdstack.io.options import ReadOptions
from svdstack.io.scoring import score_submission
from svdstack.metrics.registry import find_metric
from svdstack.storage.records import all_runs
from svdstack.storage.workspace import Workspace
from tasks import SVDSTACK, flags_for, print_header, print_row, solution_of

IMPRESSIONS = (
    "--metric=ndcg@10 --group=impression_id "
    "--columns=item=article_ids_inview,chosen=article_ids_clicked"
)
TEXT_MODEL = "--text-model=sentence-transformers/all-MiniLM-L6-v2"
# The task, the run's flags, and the metrics that score its submission if not the run's own.
CASES = {
    "ml-100k-mae": ("ml-100k", "--metric=mae", ""),
    "ml-100k-accuracy": ("ml-100k", "--metric=accuracy", ""),
    "csc311-logloss": ("csc311", "--metric=logloss", ""),
    "csc311-accuracy": ("csc311", "--metric=accuracy", ""),
    "av-online-judge": ("av-online-judge", "--metric=weighted-f1", ""),
    "frappe": ("frappe", "--metric=rmsle", ""),
    "amazon-instruments": ("amazon-instruments", "--metric=rmse", ""),
    "polimi-2023": ("polimi-2023", "--metric=map@10", ""),
    "gowalla": ("gowalla", "--metric=ndcg@20", "recall@20 ndcg@20"),
    "gowalla-in-order": ("gowalla", "--metric=ndcg@20 --in-order", "recall@20 ndcg@20"),
    "ml-100k-liked": ("ml-100k", "--metric=ndcg@10 --liked-from=4 --split=random", ""),
    "cse258-read": ("cse258-read", "--metric=accuracy --implicit --positive-share=0.5", ""),
    "ncf-ml-1m": ("ncf-ml-1m", "--metric=auc --implicit", "hit@10 ndcg@10"),
    "beauty": ("beauty", "--metric=ndcg@10 --split=next --in-order", "ndcg@10 hit@10"),
    "ml-1m-next": ("ml-1m-next", "--metric=ndcg@10 --split=next --in-order", "ndcg@10 hit@10"),
    "diginetica": ("diginetica", "--metric=mrr@20 --in-order", "mrr@20 hit@20"),
    "tafeng": ("tafeng", "--metric=recall@10 --split=next --columns=time=order_number", ""),
    "xmrec-t1": ("xmrec-t1", "--metric=ndcg@10", ""),
    "event-rec": ("event-rec", "--metric=map@200 --columns=item=event,rating=interested", ""),
    "ebnerd-demo": ("ebnerd-demo", IMPRESSIONS, "ndcg@10 gauc"),
    "ebnerd-no-later-rows": ("ebnerd-demo", f"{IMPRESSIONS} --no-later-rows", "ndcg@10 gauc"),
    "ebnerd-no-test-pairs": ("ebnerd-demo", f"{IMPRESSIONS} --no-test-pairs", "ndcg@10 gauc"),
    "taobao-multi": ("taobao-multi", "--metric=ndcg@10 --target-event=buy", "ndcg@10 hit@10"),
    "tmall-2014": (
        "tmall-2014",
        "--metric=recall@10 --target-event=1 --columns=event=type --horizon=30d",
        "",
    ),
    "citeulike-cold": ("citeulike-cold", "--metric=recall@20", ""),
    "citeulike-text-model": ("citeulike-cold", f"--metric=recall@20 {TEXT_MODEL}", ""),
    "amazon-text-model": ("amazon-instruments", f"--metric=rmse {TEXT_MODEL}", ""),
}


def measure(folder: Path, case: str, preset: str, workspace: Path) -> None:
    task, flags, metrics = CASES[case]
    files = flags_for(folder, task)
    where = f"--preset={preset}", f"--workspace={workspace}"
    cost = cost_of(SVDSTACK, "run", *files, *flags.split(), *where, stderr=subprocess.DEVNULL)
    run = all_runs(Workspace.at(workspace))[-1]
    options = ReadOptions(liked_from=run.record.settings.get("liked_from"))
    paths = run.submission, solution_of(folder, task)
    scores = [
        f"{name} {score_submission(*paths, options, find_metric(name)).score:.4f}"
        for name in metrics.split() or [run.metric]
    ]
    row = f"{run.cv_score:.4f}", ", ".join(scores), f"{cost.seconds:.0f}", f"{cost.peak_mb:.0f}"
    print_row(case, preset, *row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--preset", default="default")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--workspace", type=Path, help="keep the work here, and reuse its fits")
    options = parser.parse_args()
    print_header("case", "preset", "CV", "test", "seconds", "peak MB")
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            measure(options.folder, case, options.preset, options.workspace or Path(scratch))


if __name__ == "__main__":
    main()
