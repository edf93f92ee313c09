"""Keeping the training rows' text out of a model file."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from svdstack.data.columns import Column
from svdstack.features.tfidf import Vocabulary


def redacted(part: Any) -> Any:
    """A copy of any part of a model, without the training rows' text. No prediction changes."""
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
