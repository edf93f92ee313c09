"""From a rating competition's files to a blended leaderboard submission."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from svdstack.errors import DivergenceError, InputError
    from svdstack.flows.api import blend, run, tune
    from svdstack.metrics.metric import Metric
    from svdstack.models.autoencoder import Autoencoder
    from svdstack.models.bayesian import BayesianSVDPlusPlus
    from svdstack.models.boosted import BoostedTrees
    from svdstack.models.knn import Neighbours
    from svdstack.models.model_file import load
    from svdstack.models.sgd import (
        RSVD,
        SVD,
        AsymmetricSVD,
        BiasedSVD,
        SVDPlusPlus,
        TimeSVDPlusPlus,
    )
    from svdstack.models.text import TextRidge
    from svdstack.settings.settings import Member

__all__ = [
    "RSVD",
    "SVD",
    "AsymmetricSVD",
    "Autoencoder",
    "BayesianSVDPlusPlus",
    "BiasedSVD",
    "BoostedTrees",
    "DivergenceError",
    "InputError",
    "Member",
    "Metric",
    "Neighbours",
    "SVDPlusPlus",
    "TextRidge",
    "TimeSVDPlusPlus",
    "blend",
    "load",
    "run",
    "tune",
]

# A name is imported on first use, so that `import svdstack` and `--help` stay quick.
_MODULES = {
    "errors": ("DivergenceError", "InputError"),
    "flows.api": ("blend", "run", "tune"),
    "settings.settings": ("Member",),
    "metrics.metric": ("Metric",),
    "models.autoencoder": ("Autoencoder",),
    "models.bayesian": ("BayesianSVDPlusPlus",),
    "models.model_file": ("load",),
    "models.boosted": ("BoostedTrees",),
    "models.text": ("TextRidge",),
    "models.knn": ("Neighbours",),
    "models.sgd": ("RSVD", "SVD", "AsymmetricSVD", "BiasedSVD", "SVDPlusPlus", "TimeSVDPlusPlus"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
