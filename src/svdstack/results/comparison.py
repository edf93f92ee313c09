"""Two runs side by side: what was set differently, and whether the gap is more than noise."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from svdstack.storage.records import Run
from svdstack.tasks.answers import Gap
from svdstack.tasks.task import make_task

_NO_EFFECT = ("name", "workspace", "out", "save", "digest.model")
_CONSEQUENCES = ("params.", "digest.", "version.")
"""Listed after the settings."""


@dataclass(repr=False)
class Comparison:
    runs: tuple[Run, Run]
    differences: dict[str, tuple[Any, Any]]
    cv: Gap | None = None
    test: Gap | None = None
    notes: list[str] = field(default_factory=list)
    """Why a gap is missing."""

    def __repr__(self) -> str:
        gaps = {"CV": self.cv, "Test": self.test}
        said = [f"{rows}: {_verdict(gap, *self.runs)}" for rows, gap in gaps.items() if gap]
        return "\n".join([*said, *self.notes])


def _verdict(gap: Gap, first: Run, second: Run) -> str:
    if gap.low == gap.high == 0:
        return "the runs make the same errors."
    direction = "better" if first.record.metric.loss(gap.gap) < 0 else "worse"
    return (
        f"{second.name} is {abs(gap.gap):.5f} {direction} than {first.name}, which is "
        f"{'more than' if gap.significant else 'within'} noise\n"
        f"  (95% interval of the change: {gap.low:+.5f} to {gap.high:+.5f}, "
        f"paired over {gap.users:,} users)."
    )


def compare(first: Run, second: Run) -> Comparison:
    found = Comparison((first, second), _differences(first, second))
    if unstored := [run.name for run in (first, second) if not run.record.predictions]:
        found.notes.append(
            f"There is no paired gap, since {unstored[0]} stored no predictions. "
            "`run`, `blend` and `train --folds K` store them."
        )
        return found

    if first.record.metric != second.record.metric:
        found.notes.append(
            f"There is no paired gap between {first.metric} and {second.metric}. "
            "`blend RUN --metric` restacks a run for another metric."
        )
        return found
    if not (metric := first.known_metric() or second.known_metric()):
        found.notes.append(f"There is no paired gap, since only your code knows {first.metric}.")
        return found

    ours, theirs = first.record.digests, second.record.digests
    task = make_task(first.competition(), metric)
    one, other = first.predictions(), second.predictions()
    if ours["ratings"] != theirs["ratings"] or ours.get("positives") != theirs.get("positives"):
        found.notes.append("The CV scores cannot be compared: the runs had different ratings.")
    elif ours["folds"] != theirs["folds"]:
        found.notes.append(
            "The CV scores cannot be compared: the runs have different folds. Use the same "
            "--folds, --split and --fold-seed, or pass one's folds.csv to --fold-file."
        )
    elif "positives" in ours and ours["test"] != theirs["test"]:
        found.notes.append("The CV scores cannot be compared: they mirror different test files.")
    else:
        found.cv = task.hold_out(first.folds()).answers.gap(one.out_of_fold, other.out_of_fold)

    if task.test.answers and second.test_score is not None:
        answers = task.competition.answers_digest, second.competition().answers_digest
        if ours["test"] == theirs["test"] and answers[0] == answers[1]:
            found.test = task.test.answers.gap(one.test, other.test)
        else:
            found.notes.append("The test scores cannot be compared: the test files differ.")
    return found


def _differences(first: Run, second: Run) -> dict[str, tuple[Any, Any]]:
    shared = {m.name for m in first.models} & {m.name for m in second.models}
    ours, theirs = (dict(_flattened(_choices(run, shared))) for run in (first, second))
    return {
        key: (ours.get(key), theirs.get(key))
        for key in sorted(ours | theirs, key=lambda key: (key.startswith(_CONSEQUENCES), key))
        if ours.get(key) != theirs.get(key) and key not in _NO_EFFECT
    }


def _choices(run: Run, members: set[str]) -> dict[str, Any]:
    """All that could explain a gap. A member that only one run has is not itemised."""
    record = run.record
    return {
        "kind": record.kind,
        **record.settings,
        "models": [member.name for member in run.models],
        "params": {member.name: member.params for member in run.models if member.name in members},
        "digest": record.digests,
        "version": record.versions,
    }


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
