"""Pairs that occur more than once in the training rows, or in both training and test rows."""

from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from svdstack.arrays import Codes, Floats, Mask
from svdstack.data.interactions import Implicit, Pairs, Ratings
from svdstack.data.repeats import among, count_repeats, find_repeats, has_repeats, pair_keys
from svdstack.errors import InputError, counted
from svdstack.io.cells import Positions
from svdstack.io.competition import Competition
from svdstack.io.formats import shown
from svdstack.io.logged import Log
from svdstack.io.options import Duplicates, ReadOptions
from svdstack.io.training_set import TrainingSet, check_ratings, without_copies

_NOTABLE_SHARE = 0.05
_STRAY_ROWS = 4
_NEARLY_ALL = 0.95
_ABOUT_AS_OFTEN = 0.8
_BURST_SECONDS = 60
_OUTCOMES = {
    "last": "the later rating wins",
    "first": "the earlier rating wins",
    "mean": "their mean is used",
    "keep": "all are kept",
}


def settle_ratings(data: Competition, training: TrainingSet) -> tuple[Competition, list[str]]:
    """Apply --duplicates to the training ratings.

    By default the last rating wins, but repeats are kept if they differ in context, or if test
    pairs repeat training pairs too.
    """
    ratings, rule, test = training.ratings, training.options.duplicates, data.test
    rows, starts = find_repeats(ratings.pairs)
    if not len(rows):
        return replace(data, ratings=ratings), []
    if rule == "error":
        user = data.users.labels[ratings.pairs.users[rows[0]]]
        item = data.items.labels[ratings.pairs.items[rows[0]]]
        raise InputError(
            f"{training.name} has {counted(len(starts), 'pair')} rated more than once, such as "
            f"user {shown(user)} and item {shown(item)}. Choose another rule with --duplicates."
        )
    note = f"{counted(len(starts), 'pair')} rated more than once, in {len(rows):,} rows: "
    if test and rule in (None, "keep") and (share := _share_repeated(test, ratings.pairs)):
        kept, leaders = _keep_repeats(ratings, rows, test, share, drop_copies=rule is None)
        if len(kept) < len(ratings):
            note += f"{len(ratings) - len(kept):,} are copies, and are dropped; of the rest, "
        note += (
            f"all are kept (--duplicates). {share:.0%} of the test rows repeat a training pair, "
            "and held-out rows do so about as often"
        )
        data = replace(data, ratings=kept, test_repeats=True, held_out_with=leaders)
        return replace(data, has_repeats=has_repeats(kept.pairs)), [note]
    if in_context := rule is None and bool(ratings.pairs.context):
        rows, starts = _regrouped(rows, same_rows(ratings.pairs.take(rows), by_time=False))
        note += "those in other contexts are kept, and otherwise "
    note += f"{_OUTCOMES[rule or 'last']} (--duplicates)"
    ratings = merge_repeats(ratings, rows, starts, rule or "last")
    check_ratings(training.name, ratings, implicit=training.options.implicit)
    still_repeats = rule == "keep" or (in_context and has_repeats(ratings.pairs))
    return replace(data, ratings=ratings, has_repeats=still_repeats), [note]


def _keep_repeats(
    ratings: Ratings, rows: Positions, test: Pairs, share: float, *, drop_copies: bool
) -> tuple[Ratings, Codes | None]:
    """Keep repeated ratings, for a test set in which a `share` of the rows repeat a training pair.

    Returns the ratings, and for each row the row whose fold it must share, or None if all may be
    held out alone. Rows are tied so that held-out rows repeat a training pair about as often as
    test rows do, and so that no row is held out while a copy of it is trained on.
    """
    repeated = ratings.take(rows)
    keys = same_rows(Pairs.joined(repeated.pairs, test))
    ours, theirs = keys[: len(rows)], keys[len(rows) :]
    twins = np.bincount(ours)[ours] > 1
    agree = pd.Series(repeated.values).groupby(ours).transform("nunique").to_numpy() == 1
    # Equal rows are real repeats if the test has such rows too, and their ratings vary.
    are_natural = np.isin(theirs, ours[twins]).mean() >= twins.sum() / len(ratings) / 2
    are_copies = twins.any() and (not are_natural or agree[twins].mean() > _NEARLY_ALL)
    leaders = np.arange(len(ratings), dtype=np.int32)
    copies = _regrouped(rows[twins & agree], ours[twins & agree]) if are_copies else (rows[:0],) * 2
    if drop_copies and len(copies[0]):
        ratings = merge_repeats(ratings, *copies, "last")
        leaders = leaders[: len(ratings)]
    elif len(copies[0]):
        leaders[copies[0]] = _lasts(*copies)
    rows, starts = find_repeats(ratings.pairs)
    alone = min(1.0, share * len(ratings) / max(1, len(rows)))
    if alone < _ABOUT_AS_OFTEN:
        is_whole = np.random.default_rng(0).random(len(starts)) >= alone
        together = np.repeat(is_whole, np.diff(starts, append=len(rows)))
        leaders[rows[together]] = _lasts(rows, starts)[together]
    if len((bursts := _bursts(ratings.pairs, test))[0]):
        leaders[bursts[0]] = leaders[_lasts(*bursts)]
    is_needed = (leaders != np.arange(len(leaders))).any()
    return ratings, leaders if is_needed else None


def _bursts(rated: Pairs, test: Pairs) -> tuple[Positions, Positions]:
    """Runs of a pair's rows that are seconds apart, as when a form is sent twice.

    None are returned if test rows are about as often that close to a training row.
    """
    nothing = np.empty(0, np.intp), np.empty(0, np.intp)
    if rated.times is None or test.times is None:
        return nothing

    def runs(pairs: Pairs) -> tuple[Positions, Positions]:
        assert pairs.times is not None
        rows, starts = find_repeats(pairs)
        begins = np.diff(pairs.times[rows], prepend=-np.inf) > _BURST_SECONDS
        begins[starts] = True
        return rows, begins.cumsum()

    rows, numbers = runs(Pairs.joined(*(replace(part, context={}) for part in (rated, test))))
    is_rated = rows < len(rated)
    share_in_test = np.isin(numbers[~is_rated], numbers[is_rated]).sum() / len(test)
    rows, numbers = runs(rated)
    is_close = np.bincount(numbers)[numbers] > 1
    if share_in_test >= is_close.sum() / len(rated) / 2:
        return nothing
    return _regrouped(rows[is_close], numbers[is_close])


def same_rows(pairs: Pairs, *, by_time: bool = True) -> Positions:
    """A group number for each row. Rows share one if their pair, time and context are equal."""
    columns = [pairs.users, pairs.items, *(column.values for column in pairs.context.values())]
    columns += [pairs.times] if by_time and pairs.times is not None else []
    codes = pd.DataFrame({at: pd.factorize(column)[0] for at, column in enumerate(columns)})
    return np.asarray(codes.groupby(list(codes), sort=False).ngroup(), np.intp)


def _regrouped(rows: Positions, keys: Positions) -> tuple[Positions, Positions]:
    """`rows` grouped by `keys`, and where each group starts, as `find_repeats` returns them."""
    order = np.argsort(keys, kind="stable")
    return rows[order], np.flatnonzero(np.diff(keys[order], prepend=-1))


def _lasts(rows: Positions, starts: Positions) -> Positions:
    """For each of the grouped `rows`, the last row of its group."""
    sizes = np.diff(starts, append=len(rows))
    return np.repeat(rows[starts + sizes - 1], sizes)


def _share_repeated(test: Pairs, rated: Pairs) -> float:
    """The share of the test rows whose pair is rated, or 0 if those are a stray few."""
    count = np.count_nonzero(are_among(test, rated))
    return float(count / len(test)) if count > max(_STRAY_ROWS, _NOTABLE_SHARE * len(test)) else 0


def are_among(pairs: Pairs, others: Pairs) -> Mask:
    known = pair_keys(others.users, others.items)
    known.sort()
    return among(pair_keys(pairs.users, pairs.items), known)


def count_trained_on(test: Pairs, answers: Floats, trained: Ratings) -> int:
    """How many test rows are also training rows, with the same rating. 0 if it may be chance."""
    if not (known := are_among(test, trained.pairs)).any():
        return 0
    tested = Ratings(test, answers).take(known)
    both = Ratings.joined(tested, trained.take(are_among(trained.pairs, tested.pairs)))
    keys = same_rows(both.pairs)
    whole = pd.MultiIndex.from_arrays([keys, both.values])
    n_alike = np.isin(keys[: len(tested)], keys[len(tested) :]).sum()
    n_same = int(whole[: len(tested)].isin(whole[len(tested) :]).sum())
    is_notable = n_same >= min(len(test), max(10, len(test) / 100))
    # Where pairs are rated again and again, some earlier rating is bound to be the same.
    n_earlier = np.isin(keys[len(tested) :], keys[: len(tested)]).sum()
    is_telling = n_same > _NEARLY_ALL * n_alike and n_earlier <= 2 * n_alike
    return n_same if is_notable and is_telling else 0


def merge_repeats(
    ratings: Ratings, rows: Positions, starts: Positions, rule: Duplicates | Literal["sum"]
) -> Ratings:
    """Keep one row for each pair. `rows` and `starts` are what `find_repeats` returned."""
    if not len(rows) or rule == "keep":
        return ratings
    ends = np.append(starts[1:], len(rows))
    winners = rows[starts if rule in ("first", "sum") else ends - 1]
    if rule in ("mean", "sum"):
        values = ratings.values.copy()
        sums = np.add.reduceat(values[rows], starts, dtype=float if rule == "mean" else None)
        values[winners] = sums / (ends - starts) if rule == "mean" else sums
        ratings = Ratings(ratings.pairs, values)
    kept = np.ones(len(ratings), bool)
    kept[rows] = False
    kept[winners] = True
    return ratings.take(kept)


_MANY_PAIRS = 20
_LEAKED_SHARE = 0.1
_STRAY_SHARE = 0.001
"""If no larger share of the test pairs are training pairs, seen items were left out."""


def settle_interactions(data: Competition, training: TrainingSet) -> tuple[Competition, list[str]]:
    """Decide whether lists may hold seen items, and what becomes of repeated interactions.

    Repeats stay separate rows, unless there are no times to order them and seen items are barred.
    """
    options, notes, answers = training.options, list[str](), data.test_ratings
    if training.log:
        return _settle_logged(data, training, training.log)
    own = training.ratings if options.duplicates else _once_if_copied(training.ratings)
    if (times := len(training.ratings) // len(own)) > 1:
        notes.append(f"Every row is there {times} times, so the copies are dropped (--duplicates)")
    implicit = Implicit(options.liked_from, False, options.positive_share, training.known.events)
    history = data.ratings.take(slice(len(training.ratings), None))
    history = without_copies(history, own, bool(implicit.events))
    if len(history):
        notes.append(f"{len(history):,} rows of history are trained on, and never held out")
    rows = Ratings.joined(own, history) if len(history) else own
    n_own = len(own)
    if implicit.events:
        rows, n_own = rows.take(implicit.seen(rows.values)), int(implicit.seen(own.values).sum())
    allow_seen, reason = decide_allow_seen(rows, n_own, data.test, options)
    notes += reason
    if not allow_seen and data.test is not None and answers is not None:
        leaked = are_among(data.test.take(answers > 0), rows.pairs)
        if leaked.sum() > _LEAKED_SHARE * len(leaked):
            answers = None
            notes.append(
                f"{leaked.sum():,} of the {len(leaked):,} true test pairs are in the training "
                "file, and so are not held out. The test is not scored, unless --allow-seen says "
                "that they are returns"
            )
    if options.duplicates and implicit.events:
        raise InputError("--duplicates would merge a pair's kinds of event. Drop it.")
    if options.duplicates:
        settled, reason = settle_ratings(replace(data, test=None), training)
        own, notes = settled.ratings, notes + reason
    elif own.pairs.times is None and not allow_seen and implicit.has_counts:
        repeated, starts = find_repeats(own.pairs)
        own = merge_repeats(own, repeated, starts, "sum")
        if len(starts):
            pairs = counted(len(starts), "pair")
            notes.append(f"{pairs} in more than one row: their counts are added up")
    return replace(
        data,
        ratings=Ratings.joined(own, history) if len(history) else own,
        test_ratings=answers,
        n_history=len(history),
        implicit=replace(implicit, allow_seen=allow_seen),
        has_repeats=has_repeats(own.pairs),
        test_repeats=True,
    ), notes


def _settle_logged(
    data: Competition, training: TrainingSet, log: Log
) -> tuple[Competition, list[str]]:
    """Logged candidates all stay, since an item may be shown again and again."""
    if training.options.duplicates:
        raise InputError("--duplicates would merge the times that an item was shown. Drop it.")
    pairs, groups = training.ratings.pairs, log.groups
    own = replace(
        training.ratings, pairs=pairs.in_groups(pairs.users if groups is None else groups)
    )
    history = without_copies(data.ratings.take(slice(len(own), None)), own, are_events=False)
    history = replace(history, pairs=history.pairs.with_columns_of(own.pairs))
    said = f"{len(history):,} rows of history are trained on, and never held out"
    return replace(
        data,
        ratings=Ratings.joined(own, history) if len(history) else own,
        n_history=len(history),
        implicit=Implicit(allow_seen=True),
        file_order=np.argsort(log.places, kind="stable").astype(np.int32),
        has_repeats=has_repeats(own.pairs),
        test_repeats=True,
    ), [said] * bool(len(history))


def decide_allow_seen(
    rows: Ratings, n_own: int, test: Pairs | None, options: ReadOptions
) -> tuple[bool, list[str]]:
    """Whether lists may hold seen items, and why. The rows after the first `n_own` are history."""
    if not has_repeats(rows.pairs):
        return bool(options.allow_seen), []
    targets = np.arange(len(rows)) < n_own
    if options.liked_from is not None:
        targets &= rows.values >= np.float32(options.liked_from)
    repeats = count_repeats(rows.pairs, targets, in_order=options.in_order)
    found = f"{repeats.share:.0%} of the users' later interactions return to an item that they had"
    if options.allow_seen is not None:
        outcome = "--allow-seen allows" if options.allow_seen else "--no-allow-seen bars"
        return options.allow_seen, [f"{found}. {outcome} seen items"]
    allowed = repeats.are_notable
    if allowed and test is not None:
        if are_among(test, rows.pairs).mean() <= _STRAY_SHARE:
            allowed, found = False, f"{found}, but the test's pairs are new"
    elif repeats.unclear:
        raise InputError(
            f"{repeats.share:.0%} of the rows repeat the row before, and there are no times to "
            "tell whether users come back to items or the rows are copies. Give --allow-seen if "
            "a list may hold what its user already has, and --no-allow-seen if not (allow_seen= "
            "in Python)."
        )
    outcome = "allowed (--no-allow-seen bars them)" if allowed else "barred (--allow-seen)"
    return allowed, [f"{found}, so seen items are {outcome}"]


def _once_if_copied(rows: Ratings) -> Ratings:
    """Undo a file that holds every row twice or more, whose copies would pass for repeat visits."""
    if rows.pairs.times is not None:
        return rows  # A copy then shares its row's time, so it is in the same visit and fold.
    repeated, starts = find_repeats(rows.pairs)
    if len(repeated) < len(rows) or len(starts) < _MANY_PAIRS:
        return rows
    keys = pair_keys(rows.pairs.users, rows.pairs.items)
    order = np.lexsort((rows.values, keys))
    changes = (np.diff(keys[order]) != 0) | (np.diff(rows.values[order]) != 0)
    if (times := int(np.gcd.reduce(np.append(np.flatnonzero(changes) + 1, len(rows))))) == 1:
        return rows
    return rows.take(np.sort(order[::times]))
