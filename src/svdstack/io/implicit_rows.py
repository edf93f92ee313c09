"""Interactions: which rows are positives, their history, their repeats and the seen items."""

from dataclasses import replace

import numpy as np

from svdstack.arrays import Codes, Floats
from svdstack.data.ids import IdMap
from svdstack.data.interactions import Implicit, Pairs, Ratings
from svdstack.data.repeats import among, count_repeats, find_repeats, has_repeats, pair_keys
from svdstack.data.times import END, times_from_order
from svdstack.errors import InputError, counted
from svdstack.io.competition import Competition
from svdstack.io.duplicates import settle_repeats
from svdstack.io.names import is_count_name
from svdstack.io.options import ReadOptions
from svdstack.io.training_file import TrainingFile, check_ratings, without_copies

_FEWEST_STARS = 4
_MANY_PAIRS = 20
_LEAKED_SHARE = 0.1
_STRAY_SHARE = 0.001
"""Of the test pairs. If no more are training pairs, the organiser has left seen items out."""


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


def keep_positives(rated: TrainingFile, options: ReadOptions) -> TrainingFile:
    """Without the rows whose label or count is 0 or less. With --liked-from, all are ratings."""
    rows, values = rated.ratings, rated.ratings.values
    if options.liked_from is not None:
        return replace(rated, notes=(*rated.notes, _liked(rated, options.liked_from)))
    if values.max() <= 0:
        raise InputError(
            f"No value in {rated.name} is above 0, so no row is a positive. If that column is no "
            "label or count, leave it out with --columns, such as user,item,-."
        )
    if _is_a_scale_from_zero(rated):
        note = (
            f"The values are ratings from 0 to {values.max():g}, so every row is a positive. If "
            "only the higher ones are, give --liked-from"
        )
        rows = replace(rows, values=np.ones_like(values))
        return replace(rated, ratings=rows, notes=(*rated.notes, note))
    if n_dropped := np.count_nonzero(values <= 0):
        rows = rows.take(values > 0)
        check_ratings(rated.name, rows, implicit=True)
        users, user_codes = _first_seen_first(rated.users, rows.pairs.users)
        items, item_codes = _first_seen_first(rated.items, rows.pairs.items)

        def recoded(pairs: Pairs) -> Pairs:
            return replace(pairs, users=user_codes[pairs.users], items=item_codes[pairs.items])

        rows = replace(rows, pairs=recoded(rows.pairs))
        note = f"Left out {counted(n_dropped, 'row')} with a value of 0 or less: no positives"
        rated = replace(
            rated,
            users=users,
            items=items,
            marked=recoded(rated.marked),
            notes=(*rated.notes, note),
        )
    low, high = rows.values.min(), rows.values.max()
    if low == high:
        return replace(rated, ratings=replace(rows, values=np.ones_like(rows.values)))
    note = f"A row's value ({low:g} to {high:g}) is its confidence. For ratings, give --liked-from"
    return replace(rated, ratings=rows, notes=(*rated.notes, note))


def _is_a_scale_from_zero(rated: TrainingFile) -> bool:
    """There a 0 is a rating, or stands for none, of an item that the user did choose.

    Most ratings lie in the upper half of their scale, and most counts far below their highest.
    """
    values = rated.ratings.values
    names = [name for name, meaning in rated.known.names.items() if meaning == "rating"]
    if values.min() != 0 or any(map(is_count_name, names)):
        return False
    above = values[values > 0]
    return bool(len(np.unique(above)) >= _FEWEST_STARS and np.median(above) > above.max() / 2)


def history_rows(
    pairs: Pairs, values: Floats | None, rated: TrainingFile, options: ReadOptions
) -> Ratings:
    """History in the form of the training rows. With no times, it comes before them."""
    known, liked_from = rated.ratings, options.liked_from
    if known.pairs.times is None:
        times = None
    elif options.in_order and len(pairs):
        times = times_from_order(pairs.users) - END
    else:
        times = np.full(len(pairs), known.pairs.times.min()) if pairs.times is None else pairs.times
    plain = 1.0
    if liked_from is not None:  # Seen, and not known to be liked.
        lower = known.values[known.values < np.float32(liked_from)]
        plain = float(lower.max()) if len(lower) else liked_from - 1
    filled = np.full(len(pairs), plain, np.float32)
    if values is not None and len(np.unique(values)) > 1:
        filled = np.where(np.isnan(values) | (values == options.history_marker), filled, values)
    rows = Ratings(Pairs(pairs.users, pairs.items, times), filled)
    return rows.take(filled > 0) if liked_from is None else rows


def settle_interactions(
    data: Competition, rated: TrainingFile, options: ReadOptions, notes: list[str]
) -> Competition:
    """Decide about seen items, and about repeats: those stay rows unless nothing orders them."""
    own, history = rated.ratings, data.ratings.take(slice(len(rated.ratings), None))
    own = own if options.duplicates else _once_if_copied(own, notes)
    history = without_copies(history, own.pairs)
    if len(history):
        notes.append(f"{len(history):,} rows of history are trained on, and never held out")
    rows = Ratings.joined(own, history) if len(history) else own
    allow_seen = allows_seen(rows, len(own), data.test, options, notes)
    answers = data.test_ratings if allow_seen else _held_out_answers(data, rows.pairs, notes)
    if options.duplicates:
        settled = settle_repeats(rated, None, options.duplicates)
        own = settled.ratings
        notes += filter(None, [settled.note])
    elif own.pairs.times is None and not allow_seen and options.liked_from is None:
        own = _added_up(own, notes)
    return replace(
        data,
        ratings=Ratings.joined(own, history) if len(history) else own,
        test_ratings=answers,
        n_history=len(history),
        implicit=Implicit(options.liked_from, allow_seen, options.positive_share),
        has_repeats=has_repeats(own.pairs),
        test_repeats=True,
        notes=(*notes, *data.notes),
    )


def allows_seen(
    rows: Ratings, n_own: int, test: Pairs | None, options: ReadOptions, notes: list[str]
) -> bool:
    """Whether lists may hold seen items. The rows after the first `n_own` are history."""
    if not has_repeats(rows.pairs):
        return bool(options.allow_seen)
    targets = np.arange(len(rows)) < n_own
    if options.liked_from is not None:
        targets &= rows.values >= np.float32(options.liked_from)
    repeats = count_repeats(rows.pairs, targets, in_order=options.in_order)
    found = f"{repeats.share:.0%} of the users' later interactions return to an item that they had"
    if options.allow_seen is not None:
        outcome = "--allow-seen allows" if options.allow_seen else "--no-allow-seen bars"
        notes.append(f"{found}. {outcome} seen items")
        return options.allow_seen
    allowed = repeats.are_notable
    if allowed and test is not None:
        known = np.sort(pair_keys(rows.pairs.users, rows.pairs.items))
        if among(pair_keys(test.users, test.items), known).mean() <= _STRAY_SHARE:
            allowed, found = False, f"{found}, but the test's pairs are new"
    elif repeats.unclear:
        raise InputError(
            f"{repeats.share:.0%} of the rows repeat the row before, and there are no times to "
            "tell whether users come back to items or the rows are copies. Give --allow-seen if "
            "a list may hold what its user already has, and --no-allow-seen if not (allow_seen= "
            "in Python)."
        )
    outcome = "allowed (--no-allow-seen bars them)" if allowed else "barred (--allow-seen)"
    notes.append(f"{found}, so seen items are {outcome}")
    return allowed


def _held_out_answers(data: Competition, trained: Pairs, notes: list[str]) -> Floats | None:
    """Where users do not return to items, a true test pair that is a training pair has leaked."""
    if data.test is None or data.test_ratings is None:
        return None
    true = data.test.take(data.test_ratings > 0)
    known = np.sort(pair_keys(trained.users, trained.items))
    n_known = np.count_nonzero(among(pair_keys(true.users, true.items), known))
    if n_known <= _LEAKED_SHARE * len(true):
        return data.test_ratings
    notes.append(
        f"{n_known:,} of the {len(true):,} true test pairs are in the training file, and so are "
        "not held out. The test is not scored, unless --allow-seen says that they are returns"
    )
    return None


def _once_if_copied(rows: Ratings, notes: list[str]) -> Ratings:
    """A file that holds all its rows twice or more. The copies would pass for users' returns."""
    if rows.pairs.times is not None:
        return rows  # A copy then has its row's time, and so its visit and its fold.
    repeated, starts = find_repeats(rows.pairs)
    if len(repeated) < len(rows) or len(starts) < _MANY_PAIRS:
        return rows
    keys = pair_keys(rows.pairs.users, rows.pairs.items)
    order = np.lexsort((rows.values, keys))
    changes = (np.diff(keys[order]) != 0) | (np.diff(rows.values[order]) != 0)
    if (times := int(np.gcd.reduce(np.append(np.flatnonzero(changes) + 1, len(rows))))) == 1:
        return rows
    notes.append(f"Every row is there {times} times, so the copies are dropped (--duplicates)")
    return rows.take(np.sort(order[::times]))


def _added_up(ratings: Ratings, notes: list[str]) -> Ratings:
    rows, starts = find_repeats(ratings.pairs)
    if not len(rows):
        return ratings
    values, kept = ratings.values.copy(), np.ones(len(ratings), bool)
    values[rows[starts]] = np.add.reduceat(values[rows], starts)
    kept[rows] = False
    kept[rows[starts]] = True
    notes.append(f"{counted(len(starts), 'pair')} in more than one row: their counts are added up")
    return Ratings(ratings.pairs, values).take(kept)


def _first_seen_first(ids: IdMap, used: Codes) -> tuple[IdMap, Codes]:
    """The ids in the order of `used` and then the rest, and each old code's new one."""
    firsts = np.full(len(ids), len(used))
    np.minimum.at(firsts, used, np.arange(len(used)))
    order = np.argsort(firsts, kind="stable")
    return IdMap(ids.labels[order]), np.argsort(order).astype(np.int32)


def _liked(rated: TrainingFile, liked_from: float) -> str:
    values = rated.ratings.values
    n_liked = np.count_nonzero(values >= np.float32(liked_from))
    if not n_liked:
        raise InputError(
            f"No rating in {rated.name} reaches --liked-from {liked_from:g}. "
            f"They go from {values.min():g} to {values.max():g}."
        )
    return f"{n_liked:,} of {len(values):,} ratings are {liked_from:g} or more, and are positives"
