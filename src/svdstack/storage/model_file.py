"""Opening a model file: an `Ensemble` in the format of `data/archive.py`.

The file may be anybody's, and kernels check no bounds, so all of it is checked before it is used.
"""

from pathlib import Path

import svdstack.models.registry  # noqa: F401  Declares the classes that a model file may hold.
from svdstack.data import archive
from svdstack.data.stored import Sizes, checked_parts
from svdstack.ensemble.ensemble import Ensemble
from svdstack.errors import InputError
from svdstack.storage import legacy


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


def _check(model: Ensemble) -> None:
    parts = checked_parts(model, Ensemble, "model")
    last_rated_user = int(model.ratings.pairs.users.max(initial=0))
    sizes = Sizes(len(model.users), len(model.items), len(model.members), last_rated_user)
    for part in parts:
        if hasattr(part, "check"):
            part.check(sizes)
