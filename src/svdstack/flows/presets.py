"""Presets: which members to train, with what pinned, and how much to tune them."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    members: Mapping[str, Mapping[str, object]]
    """Each model's name, and the parameters that are pinned for it."""
    trials: int
    folds: int


_SEVEN: Mapping[str, Mapping[str, object]] = {
    "svd": {},
    "rsvd": {},
    "biased-svd": {},
    "asvd": {},
    "asvd-dual": {},
    "svdpp": {},
    "svdpp-dual": {},
}

PRESETS = {
    "fast": Preset({"biased-svd": {}, "svdpp": {}, "svdpp-dual": {}}, trials=0, folds=5),
    "default": Preset(_SEVEN, trials=16, folds=5),
    "best": Preset(_SEVEN, trials=40, folds=10),
}
