"""Every model, by its name on the command line."""

from collections.abc import Callable
from functools import partial

from svdstack.ensemble.members import Role
from svdstack.errors import InputError, did_you_mean
from svdstack.models.autoencoder import Autoencoder
from svdstack.models.bayesian import BayesianSVDPlusPlus
from svdstack.models.estimator import Estimator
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
from svdstack.models.retrievers.softmax_svd import NEXT_STEP, SoftmaxSVD
from svdstack.models.svd.estimators import (
    RSVD,
    SVD,
    AsymmetricSVD,
    BiasedSVD,
    SVDPlusPlus,
    TimeSVDPlusPlus,
)
from svdstack.models.text_ridge import TextRidge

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
    "half-ridge": partial(TextRidge, low_share=0.5),
    "low-ridge": partial(TextRidge, low_share=0.15),
    "boosted": BoostedTrees,
    "popularity": Popularity,
    "rp3beta": RP3Beta,
    "item-knn": NearestItems,
    "slim": SLIM,
    "ease": EASE,
    "als": ALS,
    "graph-svd": GraphSVD,
    "svdpp-rank": SoftmaxSVD,
    "svdpp-next": partial(SoftmaxSVD, **NEXT_STEP),
    "sasrec": SASRec,
    "content": Content,
    "content-als": ContentALS,
    "repeat": Repeat,
    "covisitation": Covisitation,
    "sequence-ridge": SequenceRidge,
    "session-knn": SessionKNN,
    "basket-knn": BasketKNN,
}
DUAL = "-dual"


def create(name: str) -> Estimator:
    """The model of this name at its defaults. The suffix `-dual` gives its dual."""
    primal = name.removesuffix(DUAL)
    if primal not in MODELS:
        for_ratings = named(Role.SCORER, Role.RERANKER)
        names = [*MODELS, *(model + DUAL for model in MODELS)]
        hint = did_you_mean(name.lower().replace("++", "pp"), names)
        raise InputError(
            f"There is no model {name!r}.{hint} "
            f"The models are {', '.join(for_ratings)}, each also with {DUAL}. "
            f"For lists and --implicit there are {', '.join(named(Role.RETRIEVER))}."
        )
    model = MODELS[primal](dual=name != primal)
    if model.dual and not model.has_dual:
        raise InputError(f"{primal} has no dual that differs from it. Drop {DUAL}.")
    return model


def named(*roles: Role) -> list[str]:
    """The names of the models that have one of these roles."""
    return [name for name, model in MODELS.items() if model().role in roles]
