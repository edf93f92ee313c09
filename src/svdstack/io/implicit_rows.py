"""Training rows that say who touched what: their flags, their values and their repeats."""

from dataclasses import replace

import numpy as np

from svdstack.errors import InputError
from svdstack.features.ratings import Floats, Ratings
from svdstack.features.repeats import find_repeats, has_repeats
from svdstack.io.duplicates import Settled, settle_repeats
from svdstack.io.options import ReadOptions
from svdstack.io.training_file import TrainingFile
from svdstack.plurals import counted


def options_for(options: ReadOptions, lists: int | None) -> ReadOptions:
    """A list metric implies --implicit. Flags that contradict the kind of task are refused."""
    implicit = options.implicit or lists is not None
    given = {
        "--liked-from": options.liked_from is not None,
        "--allow-seen": options.allow_seen,
        "--positive-share": options.positive_share is not None,
    }
    if not implicit:
        if flag := next((flag for flag, is_given in given.items() if is_given), None):
            raise InputError(f"{flag} needs --implicit, or a list metric such as --metric map@10.")
        return options
    refused = {
        "--round-to-scale is for ratings, and these are interactions": options.round_to_scale,
        "--context is for ratings: an item that is only a candidate has none": options.context,
        "--positive-share is for given pairs, not for lists": lists and given["--positive-share"],
        "--test-layout is for pairs: lists follow --sample-submission": lists
        and options.test_layout,
    }
    if why := next((why for why, is_given in refused.items() if is_given), None):
        raise InputError(f"{why}. Drop it.")
    return replace(options, implicit=True, context=False)


def settle_interactions(rated: TrainingFile, options: ReadOptions, notes: list[str]) -> Settled:
    """Repeats stay rows where there are times, and otherwise add up."""
    if options.liked_from is not None:
        notes.append(_liked(rated, options.liked_from))
        return replace(settle_repeats(rated, None, options.duplicates), test_repeats=True)
    pairs = rated.ratings.pairs
    ratings = Ratings(pairs, _confidence(rated, notes))
    if options.duplicates:
        settled = settle_repeats(replace(rated, ratings=ratings), None, options.duplicates)
        return replace(settled, test_repeats=True)
    if not has_repeats(pairs):
        return Settled(ratings)
    advice = "" if options.allow_seen else ". If lists may hold what a user has, give --allow-seen"
    if pairs.times is not None or options.allow_seen:  # A holdout needs each repeat as a row.
        return Settled(ratings, True, True, f"Some users have an item more than once{advice}")
    rows, starts = find_repeats(pairs)
    values, kept = ratings.values.copy(), np.ones(len(pairs), bool)
    values[rows[starts]] = np.add.reduceat(values[rows], starts)
    kept[rows] = False
    kept[rows[starts]] = True
    note = f"{counted(len(starts), 'pair')} in more than one row: their counts are added up"
    return Settled(Ratings(pairs, values).take(kept), note=note + advice)


def _liked(rated: TrainingFile, liked_from: float) -> str:
    values = rated.ratings.values
    n_liked = np.count_nonzero(values >= np.float32(liked_from))
    if not n_liked:
        raise InputError(
            f"No rating in {rated.name} reaches --liked-from {liked_from:g}. "
            f"They go from {values.min():g} to {values.max():g}."
        )
    return f"{n_liked:,} of {len(values):,} ratings are {liked_from:g} or more, and are positives"


def _confidence(rated: TrainingFile, notes: list[str]) -> Floats:
    values = rated.ratings.values
    low, high = values.min(), values.max()
    if low == high:
        return np.ones_like(values)
    if low > 0:
        notes.append(f"Every row is a positive, and its value ({low:g} to {high:g}) its confidence")
        return values
    notes.append(
        f"Every row is a positive. The values ({low:g} to {high:g}) are no counts, and are not "
        f"used. If only the higher ones are positives, give --liked-from"
    )
    return np.ones_like(values)
