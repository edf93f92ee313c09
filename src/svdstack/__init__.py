"""From a recommender competition's files to a blended leaderboard submission."""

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
    from svdstack.models.ranking.als import ALS
    from svdstack.models.ranking.content import Content
    from svdstack.models.ranking.ease import EASE
    from svdstack.models.ranking.graph import GraphSVD
    from svdstack.models.ranking.neighbours import SLIM, NearestItems, RP3Beta
    from svdstack.models.ranking.popularity import Popularity
    from svdstack.models.ranking.repeat import Repeat
    from svdstack.models.ranking.softmax import SoftmaxSVD
    from svdstack.models.sgd import (
        RSVD,
        SVD,
        AsymmetricSVD,
        BiasedSVD,
        SVDPlusPlus,
        TimeSVDPlusPlus,
    )
    from svdstack.models.text import TextRidge
    from svdstack.results.api import compare, inspect, leaderboard, score, split
    from svdstack.settings.settings import Member

__all__ = [
    "ALS",
    "EASE",
    "RSVD",
    "SLIM",
    "SVD",
    "AsymmetricSVD",
    "Autoencoder",
    "BayesianSVDPlusPlus",
    "BiasedSVD",
    "BoostedTrees",
    "Content",
    "DivergenceError",
    "GraphSVD",
    "InputError",
    "Member",
    "Metric",
    "NearestItems",
    "Neighbours",
    "Popularity",
    "RP3Beta",
    "Repeat",
    "SVDPlusPlus",
    "SoftmaxSVD",
    "TextRidge",
    "TimeSVDPlusPlus",
    "blend",
    "compare",
    "inspect",
    "leaderboard",
    "load",
    "run",
    "score",
    "split",
    "tune",
]

# A name is imported on first use, so that `import svdstack` and `--help` stay quick.
_MODULES = {
    "errors": ("DivergenceError", "InputError"),
    "flows.api": ("blend", "run", "tune"),
    "results.api": ("compare", "inspect", "leaderboard", "score", "split"),
    "settings.settings": ("Member",),
    "metrics.metric": ("Metric",),
    "models.autoencoder": ("Autoencoder",),
    "models.bayesian": ("BayesianSVDPlusPlus",),
    "models.model_file": ("load",),
    "models.boosted": ("BoostedTrees",),
    "models.text": ("TextRidge",),
    "models.knn": ("Neighbours",),
    "models.ranking.als": ("ALS",),
    "models.ranking.content": ("Content",),
    "models.ranking.ease": ("EASE",),
    "models.ranking.graph": ("GraphSVD",),
    "models.ranking.neighbours": ("SLIM", "NearestItems", "RP3Beta"),
    "models.ranking.popularity": ("Popularity",),
    "models.ranking.repeat": ("Repeat",),
    "models.ranking.softmax": ("SoftmaxSVD",),
    "models.sgd": ("RSVD", "SVD", "AsymmetricSVD", "BiasedSVD", "SVDPlusPlus", "TimeSVDPlusPlus"),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
