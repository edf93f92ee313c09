"""Which files svdstack wrote for --out and --save, so that it replaces those and no others."""

import filecmp
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from svdstack.errors import InputError
from svdstack.storage.keys import digest, file_digest
from svdstack.storage.records import Run, all_runs
from svdstack.storage.workspace import Workspace


@dataclass(frozen=True)
class WrittenFiles:
    """An empty file for each, named by a digest of the setting, the path and the content.

    So a file that the user has edited, replaced or copied since is the user's.
    """

    folder: Path
    workspace: Workspace | None = None

    @staticmethod
    def by_runs(workspace: Workspace) -> "WrittenFiles":
        return WrittenFiles(workspace.mlruns / "outputs", workspace)

    @staticmethod
    def by_saved_models() -> "WrittenFiles":
        """`predict` and `recommend` have no workspace, and so use the user's cache folder."""
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        return WrittenFiles(Path(cache, "svdstack", "outputs"))

    def add(self, setting: str, path: Path, content: Path) -> None:
        """Just before `content` is renamed to `path`, so that no interruption comes between."""
        with suppress(OSError):  # With a read-only home, the next command will need --force.
            self.folder.mkdir(parents=True, exist_ok=True)
            self._entry(setting, path, content).touch()

    def has(self, setting: str, path: Path) -> bool:
        with suppress(OSError):
            return self._entry(setting, path, path).exists() or bool(self.run_of(setting, path))
        return False

    def run_of(self, setting: str, path: Path) -> Run | None:
        """The latest run that was given this path, and whose record shows the file to be its."""
        with suppress(InputError):  # A damaged record shows nothing.
            for run in reversed(all_runs(self.workspace) if self.workspace else []):
                its = run.submission if setting == "out" else run.model_file
                given = run.record.settings.get(setting)
                if given and its and its.resolve() == path.resolve() and _wrote(run, setting, path):
                    return run
        return None

    def _entry(self, setting: str, path: Path, content: Path) -> Path:
        place = path.parent.resolve() / path.name
        name = self.workspace.relative(place) if self.workspace else str(place)
        return self.folder / digest(setting, name, file_digest(content))


def _wrote(run: Run, setting: str, path: Path) -> bool:
    """A record has its model file's digest. Of a submission there is MLflow's copy, or its age."""
    if setting == "save":
        return file_digest(path) == run.record.digests.get("model")
    copy = run.workspace.mlruns / "artifacts" / run.run_id / "artifacts" / path.name
    if copy.is_file():
        return filecmp.cmp(copy, path, shallow=False)
    return 0 <= path.stat().st_mtime - run.record.started.timestamp() <= run.record.timings.total
