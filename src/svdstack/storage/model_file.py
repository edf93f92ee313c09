"""Saving and opening a model file: an `Ensemble` in the format of `data/archive.py`.

The file may be anybody's, and kernels check no bounds, so all of it is checked before it is used.
"""

from contextlib import suppress
from pathlib import Path

# These declare the classes that a model file may hold.
import svdstack.features.exposure_features
import svdstack.features.group_features
import svdstack.models.registry  # noqa: F401
from svdstack.data import archive
from svdstack.data.stored import Sizes, checked_parts
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.members import Fitted
from svdstack.errors import InputError
from svdstack.fingerprints import digest, file_digest
from svdstack.storage import legacy
from svdstack.storage.workspace import Workspace


def load(path: str | Path | bytes) -> Ensemble:
    """Open a model file, or the bytes of one. It holds arrays and JSON, and runs no code."""
    source = path if isinstance(path, bytes) else Path(path).expanduser()
    content, name = archive.read(source, legacy.builders), archive.name_of(source)
    try:
        model = legacy.as_ensemble(content) if isinstance(content, dict) else content
        if isinstance(model, Ensemble):
            _check(model)
            return model
    except Exception as error:  # A check may trip over a part whose own turn has not yet come.
        raise InputError(f"{name} is damaged: {error}.") from error
    raise InputError(f"{name} is one of svdstack's working files, not a model file.")


def save_for_run(model: Ensemble, path: Path, workspace: Workspace, run: str) -> None:
    """Write a run's model file. The members that it leaves out go to the cache, for `blend`."""
    model.write(path)
    kept = model.pruned().members
    if left_out := {name: one for name, one in model.members.items() if name not in kept}:
        archive.write(_left_out_path(path, workspace, run), left_out)


def left_out_members(path: Path, workspace: Workspace, run: str) -> dict[str, Fitted]:
    """The members that a run's model file lacks, as long as the cache has them."""
    with suppress(InputError):
        return dict(archive.read(_left_out_path(path, workspace, run)))
    return {}


def _left_out_path(model_file: Path, workspace: Workspace, run: str) -> Path:
    _, models = workspace.caches
    return models / f"{digest(run, file_digest(model_file))}.fit"


def _check(model: Ensemble) -> None:
    parts = checked_parts(model, Ensemble, "model")
    last_rated_user = int(model.ratings.pairs.users.max(initial=0))
    sizes = Sizes(len(model.users), len(model.items), len(model.members), last_rated_user)
    for part in parts:
        if hasattr(part, "check"):
            part.check(sizes)
