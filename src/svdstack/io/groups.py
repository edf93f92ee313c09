"""Adding the test to a competition whose candidates are to be put in order."""

from dataclasses import replace

import numpy as np

from svdstack.arrays import Codes
from svdstack.data.ids import UNKNOWN
from svdstack.data.interactions import Pairs, TestGroups, VisibleRows
from svdstack.data.repeats import pair_keys
from svdstack.data.resemblance import timing_of
from svdstack.errors import InputError, counted
from svdstack.io.candidates import GivenCandidates, read_candidates
from svdstack.io.competition import Competition
from svdstack.io.notes import Note, notes_on
from svdstack.io.options import ReadOptions
from svdstack.io.order_layouts import order_template
from svdstack.io.rows import ParsedRows, check_some_are_known, list_owners, read_rows
from svdstack.io.schema import resolve
from svdstack.io.schema.events import target_event
from svdstack.io.schema.roles import ITEM_ROLES, TrainingInfo
from svdstack.io.table import RawTable
from svdstack.io.test_set import without_useless_context
from svdstack.io.training_set import TrainingSet


def with_test_groups(
    data: Competition,
    training: TrainingSet,
    table: RawTable,
    solution: RawTable | None,
    sample: RawTable | None,
    options: ReadOptions,
    length: int,
    visible: VisibleRows,
) -> tuple[Competition, TrainingSet, list[Note]]:
    """Add the candidates of `table`. The training set loses context that is useless there."""
    events = training.known.events or target_event(options)  # A log's events have become labels.
    known = replace(training.known, users=data.users, items=data.items, events=events)
    schema, is_logged = resolve(table, "test", options, known), training.log is not None
    given = read_candidates(schema, known, logged=is_logged)
    rows, test, rated = given.entries, given.pairs, training.ratings.pairs
    check_some_are_known(rows, known)
    template, sample_notes = order_template(given, sample, length)
    notes = notes_on(schema, rows.description) + sample_notes
    if is_logged and rated.times is not None and test.times is None:
        raise InputError(
            f"{training.name} has times, and {rows.name} has none. Name its column of times with "
            "--columns time=NAME, or give --ignore-times."
        )
    training, test = without_useless_context(training, test, rows, given.entry_of_row)
    new_user, new_item = test.users > rated.users.max(), test.items > rated.items.max()
    notes.append(
        f"{counted(len(test), 'candidate')} in {counted(len(given.groups), 'group')}: "
        f"{new_user.mean():.0%} have a new user, and {new_item.mean():.0%} a new item"
    )
    if len(test) < len(rows):
        notes.append(f"{len(rows) - len(test):,} more rows repeat a candidate within its group")
    in_training = training.log is not None and training.log.groups is not None
    groups = TestGroups(given.groups, given.column, in_training, visible)
    if solution:
        groups, answer_notes = _with_solution(groups, given, solution, options, known)
        notes += answer_notes
    elif _are_labels(rows, is_logged):
        groups = _with_answers(groups, rows, given.group_of_row[given.row_of_entry], given)
    elif rows.ratings is not None:
        notes.append(f"The values in {rows.name} are no labels, and are not scored")
    timing = data.timing
    if timing != "order" and rows.times is not None:
        timing = timing_of(replace(test, times=rows.times[given.entry_of_row]), rated)
    data = replace(data, users=given.users, items=given.items, test=test, groups=groups)
    cold_rows = int(np.count_nonzero(new_user | new_item))
    return replace(data, template=template, timing=timing, cold_rows=cold_rows), training, notes


def _are_labels(rows: ParsedRows, is_logged: bool) -> bool:
    """Whether the candidates' values are answers, and no filler or another model's scores."""
    values = rows.ratings
    if values is None or np.isnan(values).any() or not np.ptp(values):
        return False
    are_told = is_logged or rows.events or rows.schema.options.liked_from is not None
    return bool(are_told or (values.min() <= 0 and not (values % 1).any()))


def _with_solution(
    groups: TestGroups,
    given: GivenCandidates,
    table: RawTable,
    options: ReadOptions,
    known: TrainingInfo,
) -> tuple[TestGroups, list[Note]]:
    """Take the answers from a --test file beside the candidates."""
    keyed = TrainingInfo(given.groups, given.items, list_length=1, events=known.events)
    options = replace(options, group=given.column or options.group, ignore_times=True)
    schema = resolve(table, "solution", options, keyed)
    if not schema.has(*ITEM_ROLES):
        return groups, [f"{table.name} has no items, and {given.entries.name} names the users"]
    rows = read_rows(schema, keyed)
    numbers = given.groups.encode(list_owners(rows.ids))
    if (numbers == UNKNOWN).all():
        raise InputError(f"{table.name} has answers for no group of {given.entries.name}.")
    return _with_answers(groups, rows, numbers, given), notes_on(schema, rows.description)


def _with_answers(
    groups: TestGroups, rows: ParsedRows, numbers: Codes, given: GivenCandidates
) -> TestGroups:
    """`numbers` has the group of each of the `rows`. Of a repeated pair, the best grade counts."""
    items, kept = given.items.extend(rows.items)[1], rows.positives()
    kept = kept[numbers[kept] != UNKNOWN]
    if rows.ratings is not None:
        kept = kept[np.argsort(-rows.ratings[kept], kind="stable")]
    kept = kept[np.unique(pair_keys(numbers, items)[kept], return_index=True)[1]]
    if not len(kept):
        return groups
    return replace(groups, answers=Pairs(numbers[kept], items[kept]), grades=rows.grades(kept))
