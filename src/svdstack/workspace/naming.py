"""A run's name, and the files that are named after it."""

import itertools
import os
from pathlib import Path

from svdstack.workspace.folders import Workspace


def model_path(workspace: Workspace, name: str) -> Path:
    return workspace.models / f"{name}.svdstack"


def tuned_settings_path(workspace: Workspace, name: str) -> Path:
    return workspace.models / f"{name}.toml"


def free_name(workspace: Workspace, wanted: str | None, stem: str) -> str:
    """The wanted name, or else a numbered one, under which no file would be overwritten.

    An interrupted run has written none of them, so the command that resumes it gets its name.
    """
    if wanted:
        names = itertools.chain([wanted], (f"{wanted}-{n}" for n in itertools.count(2)))
    else:
        finished = len(list(workspace.runs.glob("*/run.json")))
        names = itertools.chain(f"{stem}-{n}" for n in itertools.count(finished + 1))
    return next(name for name in names if not any(map(os.path.lexists, _files(workspace, name))))


def _files(workspace: Workspace, name: str) -> list[Path]:
    record = workspace.runs / name / "run.json"
    models = model_path(workspace, name), tuned_settings_path(workspace, name)
    return [record, *models, *workspace.submissions.glob(f"{name}.*")]
