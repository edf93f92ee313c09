"""Every model, by its name on the command line."""

from collections.abc import Callable
from functools import partial

from svdstack.errors import InputError, did_you_mean
from svdstack.models.autoencoder import Autoencoder
from svdstack.models.bayesian import BayesianSVDPlusPlus
from svdstack.models.estimator import Estimator
from svdstack.models.gbdt import BoostedTrees
from svdstack.models.knn import Neighbours
from svdstack.models.retrievers.als import ALS
from svdstack.models.retrievers.base import RetrievalEstimator
from svdstack.models.retrievers.content import Content
from svdstack.models.retrievers.ease import EASE
from svdstack.models.retrievers.graph_svd import GraphSVD
from svdstack.models.retrievers.neighbours import SLIM, NearestItems, RP3Beta
from svdstack.models.retrievers.popularity import Popularity
from svdstack.models.retrievers.repeat import Repeat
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

RANKERS: dict[str, Callable[..., RetrievalEstimator]] = {
    "popularity": Popularity,
    "rp3beta": RP3Beta,
    "item-knn": NearestItems,
    "slim": SLIM,
    "ease": EASE,
    "als": ALS,
    "graph-svd": GraphSVD,
    "svdpp-rank": SoftmaxSVD,
    "content": Content,
    "repeat": Repeat,
}


MODELS: dict[str, Callable[..., Estimator]] = {
    "svd": SVD,
    "rsvd": RSVD,
    "biased-svd": BiasedSVD,
    "asvd": AsymmetricSVD,
    "svdpp": SVDPlusPlus,
    "time-svdpp": TimeSVDPlusPlus,
    "bayesian-svdpp": BayesianSVDPlusPlus,
    "bayesian-probit": partial(BayesianSVDPlusPlus, ordered_probit=True),
    "knn": Neighbours,
    "autoencoder": Autoencoder,
    "text-ridge": TextRidge,
    "body-ridge": partial(TextRidge, texts="body"),
    "title-ridge": partial(TextRidge, texts="title"),
    "boosted": BoostedTrees,
}
DUAL = "-dual"


def create(name: str) -> Estimator:
    """The model of this name at its defaults. The suffix `-dual` gives its dual."""
    primal, known = name.removesuffix(DUAL), MODELS | RANKERS
    if primal not in known:
        names = [*known, *(model + DUAL for model in known)]
        hint = did_you_mean(name.lower().replace("++", "pp"), names)
        raise InputError(
            f"There is no model {name!r}.{hint} "
            f"The models are {', '.join(MODELS)}, each also with {DUAL}. "
            f"For lists and --implicit there are {', '.join(RANKERS)}."
        )
    model = known[primal](dual=name != primal)
    if model.dual and not model.has_dual:
        raise InputError(f"{primal} has no dual that differs from it. Drop {DUAL}.")
    return model
