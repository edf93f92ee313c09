"""Taking the training rows' text out of a model before it is stored. No prediction changes."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from svdstack.features.columns import Column
from svdstack.features.terms import Vocabulary


def redacted(part: Any) -> Any:
    """`part` with each column and vocabulary in it redacted, whichever member holds it."""
    if isinstance(part, Column):
        return part.redacted()
    if isinstance(part, Vocabulary):
        return part.hashed()
    if isinstance(part, dict):
        return {name: redacted(value) for name, value in part.items()}
    if type(part) in (tuple, list):
        return type(part)(map(redacted, part))
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{f.name: redacted(getattr(part, f.name)) for f in fields(part)})
    return part
