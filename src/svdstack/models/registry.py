"""Every model, by its name on the command line."""

from collections.abc import Callable
from functools import partial

from svdstack.errors import InputError
from svdstack.models.autoencoder import Autoencoder
from svdstack.models.bayesian import BayesianSVDPlusPlus
from svdstack.models.boosted import BoostedTrees
from svdstack.models.estimator import Estimator
from svdstack.models.knn import Neighbours
from svdstack.models.ranking.registry import RANKERS
from svdstack.models.sgd import RSVD, SVD, AsymmetricSVD, BiasedSVD, SVDPlusPlus, TimeSVDPlusPlus
from svdstack.models.text import TextRidge
from svdstack.suggestions import did_you_mean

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
