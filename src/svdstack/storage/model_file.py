"""Opening a model file, which may be anybody's. Kernels check no bounds, so the file is checked.

To let a file hold a `@stored` class, put it in a table of `checks/`. Its fields are held to their
annotations, dtypes and finiteness included, so its check has only shapes and ranges to look at.
"""

from pathlib import Path

import numpy as np

from svdstack.data import archive
from svdstack.data.stored import TAGS, Sizes, checked_parts, require, within
from svdstack.ensemble.ensemble import Ensemble
from svdstack.ensemble.list_blend import ListBlend
from svdstack.errors import InputError
from svdstack.models import registry  # noqa: F401  Its classes are what a model file holds.

_FLOAT_MAX = float(np.finfo(np.float32).max)


def load(path: str | Path) -> Ensemble:
    """Open a model file. It holds arrays and JSON only, so opening it runs none of its code."""
    content = archive.read(Path(path).expanduser(), MODEL_PARTS)
    try:
        kind = ListBlend if "implicit" in content else Ensemble
        blend = kind(**content)
    except TypeError:
        raise InputError(f"{path} is one of svdstack's working files, not a model file.") from None
    try:
        parts = checked_parts(blend, kind, "model")
        last = int(blend.ratings.pairs.users.max(initial=0))
        sizes = Sizes(len(blend.users), len(blend.items), len(blend.members), last)
        for part in parts:
            if hasattr(part, "check"):
                part.check(sizes)
        _blend(blend)
    except Exception as error:  # A check may trip over a part whose own turn has not yet come.
        raise InputError(f"{path} is damaged: {error}.") from error
    return blend


def _blend(blend: Ensemble) -> None:
    for ids in (blend.users, blend.items):
        require(not ids.labels.hasnans, "an id is missing")
        require(ids.labels.is_unique, "an id is given twice")
    require(len(blend.members) == 1 or blend.stacker, "the members have no stacker")
    for part in filter(None, [blend.stacker, *blend.members.values()]):
        require(part.scale[0] <= part.scale[1], "a rating scale is upside down")
        within("the ends of a scale", -_FLOAT_MAX, _FLOAT_MAX, part.scale)
    blend.predict_codes(blend.ratings.pairs.take(slice(1)))  # Do the parts fit together?


MODEL_PARTS = TAGS.keys()
