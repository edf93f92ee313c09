"""Presets: which members to train, with what pinned, and how much to tune them."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    members: Mapping[str, Mapping[str, object]]
    """Each model's name, and the parameters that are pinned for it."""
    trials: int
    folds: int


_SVD_FAMILY: Mapping[str, Mapping[str, object]] = {
    "svd": {},
    "rsvd": {},
    "biased-svd": {},
    "asvd": {},
    "asvd-dual": {},
    "svdpp": {},
    "svdpp-dual": {},
}
_UNTUNED_AUTOENCODER = {"n_factors": 128, "reg": 5.0, "decoder_reg": 35.0}

PRESETS = {
    "fast": Preset(
        {"biased-svd": {}, "svdpp-dual": {}, "asvd-dual": {}, "knn": {}}, trials=0, folds=3
    ),
    "default": Preset(
        {
            **_SVD_FAMILY,
            "time-svdpp-dual": {},
            "bayesian-svdpp": {},
            "knn": {},
            "autoencoder-dual": _UNTUNED_AUTOENCODER,
        },
        trials=16,
        folds=5,
    ),
    "best": Preset(
        {
            **_SVD_FAMILY,
            "time-svdpp": {},
            "time-svdpp-dual": {},
            "bayesian-svdpp": {"n_epochs": 240},
            # It is its own dual, so this is a second chain, with more factors.
            "bayesian-svdpp-dual": {"n_factors": 63, "n_epochs": 120},
            "bayesian-probit": {"n_epochs": 240},
            "knn": {},
            "knn-dual": {},
            "autoencoder": _UNTUNED_AUTOENCODER,
            "autoencoder-dual": {},
        },
        trials=16,
        folds=5,
    ),
}
