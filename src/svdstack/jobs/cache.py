"""Finished fits, kept under the key of everything that went into them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from svdstack.data import archive
from svdstack.errors import InputError
from svdstack.fingerprints import digest
from svdstack.jobs.job import Job, Result
from svdstack.storage.model_file import MODEL_PARTS
from svdstack.storage.workspace import Workspace

T = TypeVar("T")
_FIELDS = (
    "state",
    "predictions",
    "curve",
    "watched",
    "nbytes",
    "importances",
    "error",
    "seconds",
    "cost",
)


class Cache:
    """Only the process that holds the workspace's lock writes here."""

    def __init__(self, workspace: Workspace) -> None:
        self._results, self._models = workspace.caches

    def __contains__(self, job: Job) -> bool:
        has_model = not job.keep_model or self._model_path(job).exists()
        return has_model and self._result_path(job).exists()

    def get(self, job: Job, watched: tuple[str, ...]) -> Result | None:
        """None if the job has to be run, which includes when its entry is damaged.

        A fit serves every metric, but its curve only the one with the key `watched`.
        """
        for path in (self._result_path(job), self._pruned_path(job, watched)):
            try:
                result = Result(**archive.read(path))
                if result.state == "diverged":  # as an earlier release kept them
                    continue
                if result.watched != watched and job.bar is not None:
                    continue
                result.curve = list(result.curve) if result.watched == watched else []
                if job.keep_model and result.state == "done":
                    result.fitted = archive.read(self._model_path(job), MODEL_PARTS)
            except InputError:
                continue
            return result
        return None

    def put(self, job: Job, result: Result) -> None:
        if result.state in ("late", "diverged"):
            return
        if result.fitted is not None:
            archive.write(self._model_path(job), result.fitted)
        pruned = result.state == "pruned"
        path = self._pruned_path(job, result.watched) if pruned else self._result_path(job)
        archive.write(path, {name: getattr(result, name) for name in _FIELDS})

    def remembered(self, key: str, kinds: Iterable[type], work: Callable[[], T]) -> T:
        """What is kept under this key, made of these and a model's parts, or else `work()`."""
        path = self._results / f"{key}.fit"
        with suppress(InputError):
            kept: T = archive.read(path, (*kinds, *MODEL_PARTS))
            return kept
        archive.write(path, made := work())
        return made

    def _result_path(self, job: Job) -> Path:
        return self._results / f"{job.key}.fit"

    def _pruned_path(self, job: Job, watched: tuple[str, ...]) -> Path:
        """Where a fit is pruned depends on the bar. What a whole fit gives does not."""
        return self._results / f"{digest(job.key, job.bar, *watched)}.fit"

    def _model_path(self, job: Job) -> Path:
        return self._models / f"{job.key}.fit"
