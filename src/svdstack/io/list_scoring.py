"""Scoring a file of lists, or one of scored pairs, which a list metric puts in order."""

import numpy as np
import pandas as pd

from svdstack.errors import InputError
from svdstack.features.ids import Codes, IdMap
from svdstack.features.repeats import pair_keys
from svdstack.features.row_order import places_within
from svdstack.io.audience import are_filler
from svdstack.io.formats.sheet import shown
from svdstack.io.formats.sources import Source
from svdstack.io.list_file import ListFile, read_list_file
from svdstack.io.names import rank_column
from svdstack.io.options import ReadOptions
from svdstack.io.submission import cells_of
from svdstack.metrics.lists import score_lists
from svdstack.metrics.metric import Metric
from svdstack.plurals import counted


def score_list_file(
    submission: Source, solution: Source, options: ReadOptions, metric: Metric
) -> tuple[float, int, list[str]]:
    """The mean over the users who have a positive in the solution, their number, and notes."""
    given = read_list_file(submission, "submission", options)
    answers = read_list_file(solution, "solution", options)
    if given.pairs is None or answers.pairs is None:
        raise InputError(f"{(answers if given.pairs else given).name} names users, but no items.")
    users, items = given.user_codes(IdMap())[0], IdMap().extend(given.pairs.items)[0]
    positives = answers.positives(users, items, options.liked_from)
    if not len(positives) or are_filler(positives.users, positives.items):
        raise InputError(
            f"{answers.name} has no answers, or the same ones for everybody. "
            "The submission comes first, then the solution."
        )
    scored = np.unique(positives.users)
    if len(missing := scored[scored >= len(users)]):
        first = answers.user_codes(users)[0].labels[missing[0]]
        raise InputError(
            f"{given.name} lacks {len(missing):,} of the {counted(len(scored), 'user')} of "
            f"{answers.name}. The first is {shown(first)}."
        )
    lists = _lists_in(given, users, items, metric.length)
    notes = [given.description, answers.description]
    if short := np.count_nonzero(lists[scored, -1] < 0):
        notes.append(f"{counted(short, 'list')} with fewer than {metric.length} different items")
    return float(score_lists(metric, scored, lists[scored], positives).mean()), len(scored), notes


def _lists_in(file: ListFile, users: IdMap, items: IdMap, length: int) -> Codes:
    """A row for each user. In a list a repeat wastes its place; among scored pairs it is one."""
    assert file.pairs is not None
    owners, codes = users.encode(file.pairs.users), items.encode(file.pairs.items)
    rank = None if file.sheet.list_mark else rank_column(file.sheet.header or ())
    rows = np.arange(len(owners))
    if rank is not None:
        ranks = pd.to_numeric(cells_of(file.sheet)[rank].to_pandas(), errors="coerce")
        rows = np.argsort(ranks.to_numpy(), kind="stable")
    elif (scores := file.pairs.ratings) is not None:
        # Ties go by id, since a file's order may follow its answers.
        rows = np.lexsort((items.labels.argsort().argsort()[codes], -scores))
        rows = rows[~pd.Index(pair_keys(owners, codes)[rows]).duplicated()]
    rows = rows[np.argsort(owners[rows], kind="stable")]
    places = places_within(owners[rows])
    rows, places = rows[places < length], places[places < length]
    lists = np.full((len(users), length), -1, np.int32)
    lists[owners[rows], places] = codes[rows]
    return lists
