"""Opening a model file, which may be anybody's. Kernels check no bounds, so the file is checked.

To let a file hold a `@stored` class, put it in a table of `checks/`. Its fields are held to their
annotations, dtypes and finiteness included, so its check has only shapes and ranges to look at.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from svdstack.errors import InputError
from svdstack.features import archive
from svdstack.features.annotations import checked_parts
from svdstack.models.blend import Blend
from svdstack.models.checks import context, decisions, lists, ratings, scorers
from svdstack.models.checks.rules import require, within
from svdstack.models.list_blend import ListBlend

_FLOAT_MAX = float(np.finfo(np.float32).max)


def load(path: str | Path) -> Blend:
    """Open a model file. It holds arrays and JSON only, so opening it runs none of its code."""
    content = archive.read(Path(path).expanduser(), MODEL_PARTS)
    try:
        kind = ListBlend if "implicit" in content else Blend
        blend = kind(**content)
    except TypeError:
        raise InputError(f"{path} is one of svdstack's working files, not a model file.") from None
    try:
        for part in checked_parts(blend, kind, "model"):
            if check := _CHECKS.get(type(part)):
                check(part, blend)
        _blend(blend)
    except Exception as error:  # A check may trip over a part whose own turn has not yet come.
        raise InputError(f"{path} is damaged: {error}.") from error
    return blend


def _blend(blend: Blend) -> None:
    for ids in (blend.users, blend.items):
        require(not ids.labels.hasnans, "an id is missing")
        require(ids.labels.is_unique, "an id is given twice")
    require(len(blend.members) == 1 or blend.stacker, "the members have no stacker")
    for part in filter(None, [blend.stacker, *blend.members.values()]):
        require(part.scale[0] <= part.scale[1], "a rating scale is upside down")
        within("the ends of a scale", -_FLOAT_MAX, _FLOAT_MAX, part.scale)
    blend.predict_codes(blend.ratings.pairs.take(slice(1)))  # Do the parts fit together?


_CHECKS: dict[type, Callable[[Any, Blend], None] | None] = {
    **ratings.CHECKS,
    **context.CHECKS,
    **decisions.CHECKS,
    **lists.CHECKS,
    **scorers.CHECKS,
}
MODEL_PARTS = tuple(_CHECKS)
"""The only classes that a model file may hold."""
