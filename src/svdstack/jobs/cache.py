"""Finished fits, kept under the key of everything that went into them."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from svdstack.data import archive
from svdstack.errors import InputError
from svdstack.fingerprints import digest
from svdstack.jobs.foreign import ForeignScorer, is_ours
from svdstack.jobs.job import Job, Result
from svdstack.storage.workspace import Workspace

T = TypeVar("T")


class Cache:
    """Fits' results on disk. Only the process that holds the workspace's lock writes here."""

    def __init__(self, workspace: Workspace) -> None:
        self._results, self._models = workspace.caches

    def __contains__(self, job: Job) -> bool:
        has_model = (
            job.fold is not None or not is_ours(job.estimator) or self._model_path(job).exists()
        )
        return has_model and self._result_path(job).exists()

    def get(self, job: Job, curve_metric: tuple[str, ...]) -> Result | None:
        """The job's cached result, or None if its entry is missing or damaged.

        Predictions suit any metric. A curve is reused only if it measured `curve_metric`.
        """
        for path in (self._result_path(job), self._pruned_path(job, curve_metric)):
            try:
                result = Result(**archive.read(path))
                if result.curve_metric != curve_metric and job.thresholds is not None:
                    continue
                result.curve = list(result.curve) if result.curve_metric == curve_metric else []
                if result.state == "done" and result.predictions is None:
                    result.fitted = archive.read(self._model_path(job))
            except InputError:
                continue
            return result
        return None

    def put(self, job: Job, result: Result) -> None:
        if result.state in ("late", "diverged") or isinstance(result.fitted, ForeignScorer):
            return
        if result.fitted is not None:
            archive.write(self._model_path(job), result.fitted)
        pruned = result.state == "pruned"
        path = self._pruned_path(job, result.curve_metric) if pruned else self._result_path(job)
        archive.write(path, vars(result) | {"fitted": None, "started": 0.0})

    def remembered(
        self,
        key: str | None,
        work: Callable[[], T],
        is_usable: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """What is kept under this key, or else `work()`. With no key, nothing is kept."""
        if key is None:
            return work()
        path = self._results / f"{key}.fit"
        with suppress(InputError):
            kept: T = archive.read(path)
            if is_usable(kept):
                return kept
        archive.write(path, made := work())
        return made

    def _result_path(self, job: Job) -> Path:
        return self._results / f"{job.key}.fit"

    def _pruned_path(self, job: Job, curve_metric: tuple[str, ...]) -> Path:
        """The path of a pruned result. Unlike a finished one, it depends on the thresholds."""
        return self._results / f"{digest(job.key, job.thresholds, *curve_metric)}.fit"

    def _model_path(self, job: Job) -> Path:
        return self._models / f"{job.key}.fit"
