"""Which kind of problem a competition and a metric make."""

from svdstack.io.competition import Competition
from svdstack.jobs.given_pairs import GivenPairs
from svdstack.jobs.lists import Lists
from svdstack.jobs.problem import Problem
from svdstack.metrics.metric import Metric
from svdstack.splitting.folds import Folds


def pose(
    competition: Competition, folds: Folds | None, metric: Metric, rounded: bool = False
) -> Problem:
    if competition.target_users:
        return Lists(competition, folds, metric)
    if competition.implicit:
        return GivenPairs(competition, folds, metric)
    return Problem(competition, folds, metric, rounded)
