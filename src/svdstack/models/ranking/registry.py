"""Every model of interactions, by its name on the command line."""

from collections.abc import Callable

from svdstack.models.ranking.als import ALS
from svdstack.models.ranking.content import Content
from svdstack.models.ranking.ease import EASE
from svdstack.models.ranking.graph import GraphSVD
from svdstack.models.ranking.neighbours import SLIM, NearestItems, RP3Beta
from svdstack.models.ranking.popularity import Popularity
from svdstack.models.ranking.ranker import Ranker
from svdstack.models.ranking.repeat import Repeat
from svdstack.models.ranking.softmax import SoftmaxSVD

RANKERS: dict[str, Callable[..., Ranker]] = {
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
