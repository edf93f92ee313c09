"""A run's table: a row for each member, best first, and then the blend's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

if TYPE_CHECKING:
    from svdstack.storage.records import Run, Scored

_STYLES = {"candidates' recall": ".3f", "weight": ".2f", "trials": "d", "seconds": ".1f"}


def rows_of(run: Run) -> list[dict[str, Any]]:
    """None is an empty cell, and a column of nothing else is left out. Sizes are in bytes."""
    record, title = run.record, run.record.metric.title

    def scores(name: str, scored: Scored) -> dict[str, Any]:
        return {
            "model": name,
            f"{'best' if record.kind == 'tune' else 'CV'} {title}": scored.cv_score,
            f"test {title}": scored.test_score,
            "candidates' recall": scored.candidate_recall,
        }

    rows = [
        scores(member.name, member)
        | {
            "weight": member.weight,
            "dual adds": member.dual_gain,
            "trials": member.trials or None,
            "tuning adds": member.tuning_gain,
            "seconds": member.seconds + member.tuning_seconds or None,
            "size": member.nbytes or None,
        }
        for member in run.best_first
    ]
    if has_blend(run):
        size = path.stat().st_size if (path := run.model_file) and path.exists() else None
        rows.append(scores("blend", record) | {"seconds": record.timings.finishing, "size": size})
    names = [name for name in rows[0] if any(row.get(name) is not None for row in rows)]
    return [{name: row.get(name) for name in names} for row in rows]


def has_blend(run: Run) -> bool:
    return run.record.kind in ("run", "blend")


def written(run: Run) -> list[dict[str, str]]:
    """The same as text."""

    def cell(name: str, value: Any) -> str:
        if value is None or isinstance(value, str):
            return value or ""
        return decimal(value) if name == "size" else format(value, _STYLES.get(name, ".4f"))

    return [{name: cell(name, value) for name, value in row.items()} for row in rows_of(run)]
