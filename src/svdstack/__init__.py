"""From a recommender competition's files to a blended leaderboard submission."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

    from svdstack.errors import DivergenceError, InputError
    from svdstack.flows.api import blend, run, tune
    from svdstack.metrics.metric import Metric
    from svdstack.models.autoencoder import Autoencoder
    from svdstack.models.bayesian import BayesianSVDPlusPlus
    from svdstack.models.gbdt import BoostedTrees
    from svdstack.models.knn import Neighbours
    from svdstack.models.retrievers.als import ALS
    from svdstack.models.retrievers.content import Content
    from svdstack.models.retrievers.content_als import ContentALS
    from svdstack.models.retrievers.covisitation import Covisitation
    from svdstack.models.retrievers.ease import EASE
    from svdstack.models.retrievers.graph_svd import GraphSVD
    from svdstack.models.retrievers.neighbours import NearestItems, RP3Beta
    from svdstack.models.retrievers.popularity import Popularity
    from svdstack.models.retrievers.repeat import Repeat
    from svdstack.models.retrievers.sasrec import SASRec
    from svdstack.models.retrievers.sequence_ridge import SequenceRidge
    from svdstack.models.retrievers.session_knn import BasketKNN, SessionKNN
    from svdstack.models.retrievers.slim import SLIM
    from svdstack.models.retrievers.softmax_svd import SoftmaxSVD
    from svdstack.models.svd.estimators import (
        RSVD,
        SVD,
        AsymmetricSVD,
        BiasedSVD,
        SVDPlusPlus,
        TimeSVDPlusPlus,
    )
    from svdstack.models.text_ridge import TextRidge
    from svdstack.results.api import compare, inspect, leaderboard, score, split
    from svdstack.settings.members import Member
    from svdstack.storage.model_file import load

__all__ = [
    "ALS",
    "EASE",
    "RSVD",
    "SLIM",
    "SVD",
    "AsymmetricSVD",
    "Autoencoder",
    "BasketKNN",
    "BayesianSVDPlusPlus",
    "BiasedSVD",
    "BoostedTrees",
    "Content",
    "ContentALS",
    "Covisitation",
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
    "SASRec",
    "SVDPlusPlus",
    "SequenceRidge",
    "SessionKNN",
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
    "metrics.metric": ("Metric",),
    "models.autoencoder": ("Autoencoder",),
    "models.bayesian": ("BayesianSVDPlusPlus",),
    "models.gbdt": ("BoostedTrees",),
    "models.knn": ("Neighbours",),
    "storage.model_file": ("load",),
    "models.retrievers.als": ("ALS",),
    "models.retrievers.content": ("Content",),
    "models.retrievers.content_als": ("ContentALS",),
    "models.retrievers.covisitation": ("Covisitation",),
    "models.retrievers.ease": ("EASE",),
    "models.retrievers.graph_svd": ("GraphSVD",),
    "models.retrievers.neighbours": ("NearestItems", "RP3Beta"),
    "models.retrievers.sequence_ridge": ("SequenceRidge",),
    "models.retrievers.session_knn": ("BasketKNN", "SessionKNN"),
    "models.retrievers.slim": ("SLIM",),
    "models.retrievers.popularity": ("Popularity",),
    "models.retrievers.repeat": ("Repeat",),
    "models.retrievers.sasrec": ("SASRec",),
    "models.retrievers.softmax_svd": ("SoftmaxSVD",),
    "models.svd.estimators": (
        "RSVD",
        "SVD",
        "AsymmetricSVD",
        "BiasedSVD",
        "SVDPlusPlus",
        "TimeSVDPlusPlus",
    ),
    "models.text_ridge": ("TextRidge",),
    "results.api": ("compare", "inspect", "leaderboard", "score", "split"),
    "settings.members": ("Member",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class _OlderModules:
    """Finds the modules that earlier releases' pickles name, once no other finder has."""

    def find_spec(self, name: str, *where: object) -> "ModuleSpec | None":
        if not name.startswith(f"{__name__}."):
            return None
        from svdstack.storage.legacy import PickledModules

        return PickledModules().spec(name)


sys.meta_path.append(_OlderModules())


def __dir__() -> list[str]:
    return __all__
