"""Holdouts for what comes next: each user's next step, whole late sessions, or the last periods.

A step is a user's rows of one time: one item, or a basket.
"""

from dataclasses import replace

import numpy as np

from svdstack.arrays import Codes, Doubles, Mask, Offsets, Seconds
from svdstack.data.interactions import Pairs
from svdstack.data.times import DAY, places_within, step_numbers
from svdstack.errors import InputError, counted
from svdstack.io.competition import Competition
from svdstack.splitting.folds import TRAIN_ONLY, Folds, one_holdout
from svdstack.splitting.schemes import FEWEST_USERS

MOST_CUTS = 4
"""Each user gives at most so many queries, from their last steps."""
MOST_PERIODS = 3
_SHARE_OF_STEPS = 0.03  # that a user loses to further cuts
_SHARE_OF_SESSIONS, _SHARE_IN_PERIODS = 0.1, 0.25  # of the rows
_SHORT_OF = 0.1  # the share of the test's lengths that the cuts may have too few of
_FEWEST_CUTS = 300  # With fewer, their noise does more harm than their lengths.


def hold_out_next(
    pairs: Pairs,
    targets: Codes,
    most_lists: int,
    seed: int,
    several: bool,
    answers: Mask | None = None,
) -> Folds:
    """Hold out the last step of the test's users. With `several`, more where the users are few.

    If only some rows can be `answers`, it is the last step that has one, and all after it.
    """
    assert pairs.times is not None
    steps = step_numbers(pairs.users, pairs.times)
    firsts, lasts = _extremes(pairs.users, steps)
    if answers is not None:
        (_, lasts), several = _extremes(pairs.users, np.where(answers, steps, -1)), False
    able = np.flatnonzero(lasts > firsts)
    users = np.intersect1d(able, targets)
    users = np.random.default_rng(seed).permutation(users if len(users) >= FEWEST_USERS else able)
    users = users[:most_lists]
    if not len(users):
        raise InputError(
            "--split next needs users with rows at two times or more, and there are none."
        )
    room = min(most_lists // len(users), int(_SHARE_OF_STEPS * np.mean((lasts - firsts)[users])))
    n_cuts = int(np.clip(room, 1, MOST_CUTS)) if several else 1
    start = np.maximum(firsts + 1, lasts + 1 - n_cuts)
    held = np.isin(pairs.users, users) & (steps >= start[pairs.users])
    asked = held if answers is None else held & answers
    cuts = _cuts_before(steps, asked, firsts[pairs.users])
    what = "next item" if len(cuts) == asked.sum() else "next basket"
    again = f", up to {n_cuts} times each" if n_cuts > 1 else ""
    reason = f"One holdout of the {what} of {counted(len(users), 'user')}{again}."
    return Folds(one_holdout(held), 1, "next", reason, cuts=cuts)


def hold_out_sessions(
    pairs: Pairs, test: Pairs, most_lists: int, seed: int, horizon: float | None
) -> Folds:
    """Hold out whole late sessions, and cut them to the lengths of the `test`'s histories."""
    assert pairs.times is not None
    # By their ends, since the sessions that start last are cut short by the end of the log.
    _, ends = _extremes(pairs.users, pairs.times)
    latest_first, sizes = np.argsort(-ends, kind="stable"), np.bincount(pairs.users)
    latest_first = latest_first[sizes[latest_first] > 0]
    room = min(_SHARE_OF_SESSIONS * len(pairs), 2 * most_lists)
    count = max(1, int(np.searchsorted(sizes[latest_first].cumsum(), room)))
    if horizon:
        count = int(np.count_nonzero(ends[latest_first] > pairs.times.max() - horizon))
    held = np.isin(pairs.users, latest_first[:count])
    cuts = _cuts_like(test, pairs, held, most_lists, seed)
    if not len(cuts) or held.all():
        raise InputError(
            "The latest sessions cannot be held out and cut: they are all the rows, or have only "
            "one step each. Give another --horizon, or --split random."
        )
    reason = (
        f"One holdout of the latest {counted(count, 'session')}, cut {len(cuts):,} times to the "
        "lengths of the test's histories, since the test's sessions are new."
    )
    return Folds(one_holdout(held), 1, "next", reason, cuts=cuts)


def with_cuts(folds: Folds, pairs: Pairs, test: Pairs | None, most_lists: int, seed: int) -> Folds:
    """A user's own holdout, asked for a step at a time. `test` is the histories of new sessions."""
    assert pairs.times is not None
    steps, held = step_numbers(pairs.users, pairs.times), folds.held_out(0)
    firsts, _ = _extremes(pairs.users, steps)
    _, last_kept = _extremes(pairs.users, np.where(held, -1, steps))
    if test is None:
        cuts = _cuts_before(steps, held, firsts[pairs.users])
    else:
        cuts = _cuts_like(test, pairs, held, most_lists, seed)
    if folds.n_folds > 1 or not len(cuts) or (steps <= last_kept[pairs.users])[held].any():
        raise InputError(
            "For what comes next, --fold-file must have one fold, of users' last steps or of whole "
            "sessions, and the fold -1 for all other rows."
        )
    return replace(folds, scheme="next", cuts=cuts)


def _cuts_before(steps: Offsets, held: Mask, first_steps: Doubles) -> Codes:
    """A row of the step before each held-out one, unless that is its user's first."""
    return _a_row_of(steps, np.unique(steps[held & (steps > first_steps)]) - 1)


def _cuts_like(test: Pairs, pairs: Pairs, held: Mask, most: int, seed: int) -> Codes:
    """Rows at which to cut the held-out sessions, for histories as long as the `test`'s."""
    rows = np.flatnonzero(held)
    steps, lengths, is_last = _steps_in_order(pairs.take(rows))
    if not len(prefixes := np.flatnonzero(~is_last)):
        return np.empty(0, np.int32)
    _, wanted, is_whole = _steps_in_order(test)
    chosen = _sample_like(lengths[prefixes], wanted[is_whole], most, np.random.default_rng(seed))
    return rows[_a_row_of(steps, prefixes[chosen])].astype(np.int32)


def hold_out_periods(pairs: Pairs, horizon: float, most_lists: int = 0) -> Folds:
    """Hold out the last period, and earlier ones as further folds while lists are wanted.

    A period is predicted only from the rows before it.
    """
    assert pairs.times is not None
    periods = np.minimum((pairs.times.max() - pairs.times) // horizon, MOST_PERIODS).astype(np.int8)
    count, n_lists = 1, len(np.unique(pairs.users[periods == 0]))
    while count < MOST_PERIODS and np.mean(periods <= count) <= _SHARE_IN_PERIODS:
        more = len(np.unique(pairs.users[periods == count]))
        if more < FEWEST_USERS or (n_lists := n_lists + more) > most_lists:
            break
        count += 1
    assignment = np.where(periods < count, periods, np.int8(TRAIN_ONLY))
    length = f"{horizon / DAY:g} days" if horizon >= DAY else f"{horizon / 3600:g} hours"
    what = "One holdout of the last" if count == 1 else f"{count} holdouts, of the last periods of"
    reason = f"{what} {length} ({np.count_nonzero(periods < count):,} rows)."
    return Folds(assignment, count, "horizon", reason)


def check_horizon(data: Competition, horizon: float | None) -> None:
    times = data.without_history().ratings.pairs.times
    if horizon and (times is None or data.timing == "order"):
        raise InputError("--horizon needs times in the training file. Try --split next.")
    if horizon and times is not None and horizon >= np.ptp(times):
        raise InputError(
            f"--horizon is {horizon / DAY:g} days, and the training rows span only "
            f"{np.ptp(times) / DAY:.3g}. Give a shorter one."
        )


def _extremes(users: Codes, values: Offsets | Seconds) -> tuple[Doubles, Doubles]:
    """Each user's lowest and highest value."""
    lowest, highest = np.full(users.max() + 1, np.inf), np.full(users.max() + 1, -np.inf)
    np.minimum.at(lowest, users, values)
    np.maximum.at(highest, users, values)
    return lowest, highest


def _steps_in_order(pairs: Pairs) -> tuple[Offsets, Offsets, Mask]:
    """Each row's step. For each step, the length of the history up to it, and if it is the last."""
    assert pairs.times is not None
    steps = step_numbers(pairs.users, pairs.times)
    users = pairs.users[np.unique(steps, return_index=True)[1]]
    return steps, places_within(users) + 1, np.diff(users, append=-1) != 0


def _a_row_of(steps: Offsets, wanted: Offsets) -> Codes:
    rows = np.flatnonzero(np.isin(steps, wanted))
    return rows[np.unique(steps[rows], return_index=True)[1]].astype(np.int32)


def _sample_like(lengths: Offsets, wanted: Offsets, most: int, rng: np.random.Generator) -> Offsets:
    """A sample of `lengths` that is distributed as `wanted` is, in bins of half an octave."""
    ours, theirs = ((2 * np.log2(one)).astype(np.intp) for one in (lengths, wanted))
    n_bins = 1 + max(ours.max(), theirs.max(initial=0))
    available, shares = np.bincount(ours, minlength=n_bins), np.bincount(theirs, minlength=n_bins)
    order = rng.permutation(len(ours))
    if not (usable := (available > 0) & (shares > 0)).any():
        return np.sort(order[:most])
    shares = shares * usable / shares[usable].sum()
    sizes = available[usable] / shares[usable]
    size = np.quantile(sizes, _SHORT_OF, weights=shares[usable], method="inverted_cdf")
    size = max(size, _FEWEST_CUTS)
    order = order[np.argsort(ours[order], kind="stable")]
    return np.sort(
        order[places_within(ours[order]) < np.ceil(min(size, most) * shares)[ours[order]]]
    )
