"""Who is to get a list: the test file and the sample, set against the training file."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from svdstack.errors import InputError
from svdstack.features.ids import Codes, IdMap
from svdstack.features.interactions import Audience
from svdstack.features.ratings import Pairs
from svdstack.io.id_checks import misspelling
from svdstack.io.list_file import ListFile
from svdstack.io.list_sample import list_template
from svdstack.io.list_submission import ListTemplate
from svdstack.io.options import ReadOptions
from svdstack.plurals import counted


class Addressed(NamedTuple):
    users: IdMap
    """With those that only the test file has."""
    audience: Audience
    template: ListTemplate
    n_cold: int


def find_audience(
    test: ListFile | None,
    sample: ListFile | None,
    users: IdMap,
    items: IdMap,
    rated: Pairs,
    length: int,
    options: ReadOptions,
    notes: list[str],
) -> Addressed:
    """Nothing but `answers` depends on the test file's items, or on their times."""
    notes += [file.description for file in (test, sample) if file]
    naming = _naming_file(test, sample, notes)
    if naming is None:
        codes, typed = np.arange(len(users), dtype=np.int32), users.labels
        notes.append(f"With no test file, all {len(users):,} users get a list")
    else:
        if problem := misspelling(naming.name, "user", naming.users.categories, users):
            raise InputError(problem)
        users, of_rows = naming.user_codes(users)
        firsts = np.flatnonzero(~pd.Series(of_rows).duplicated())
        codes = of_rows[firsts]
        typed = users.decode(codes) if naming.sheet.kinds else pd.Index(naming.users[firsts])
    n_rows = np.bincount(rated.users, minlength=len(users))[codes]
    if n_cold := int(np.count_nonzero(n_rows == 0)):
        doubt = ". Do the files belong together?" if n_cold == len(codes) else ""
        notes.append(
            f"{n_cold:,} of the {counted(len(codes), 'user')} to list for have no history{doubt}"
        )
    fewest = np.clip(len(items) - n_rows * (not options.allow_seen), 0, length).astype(np.int32)
    labels = pa.array(typed.to_numpy(object), pa.string())
    template = list_template(sample, labels, items, fewest, length, options.encoding, notes)
    answers = _answers(test, users, items, options, notes) if test and test.pairs else None
    return Addressed(users, Audience(codes, answers), template, n_cold)


def _naming_file(
    test: ListFile | None, sample: ListFile | None, notes: list[str]
) -> ListFile | None:
    """The test file names the users. The sample gives their order, if it has the same ones."""
    if test is None or sample is None:
        return test or sample
    listed = sample.user_codes(IdMap())[0]
    both, codes = test.user_codes(listed)
    n_asked = len(np.unique(codes))
    if len(listed) == len(both) == n_asked:
        return sample
    notes.append(
        f"Warning: {test.name} has {counted(n_asked, 'user')} and {sample.name} has "
        f"{len(listed):,}, of whom {len(both) - n_asked:,} are not in the first. The lists are for "
        "the test file's users"
    )
    return test


def _answers(
    test: ListFile, users: IdMap, items: IdMap, options: ReadOptions, notes: list[str]
) -> Pairs | None:
    assert test.pairs is not None
    found, values = test.positives(users, items, options.liked_from), test.pairs.ratings
    is_rated = values is not None and not np.isnan(values).any()
    if options.liked_from is not None and not is_rated and not test.sheet.list_mark:
        why = "they have no ratings to say which were liked"
    elif not np.any(found.items < len(items)):
        why = "none of them is both a positive and a known item"
    elif are_filler(found.users, found.items):
        why = "every user has the same ones"
    else:
        return found
    notes.append(f"The items in {test.name} are not scored, since {why}")
    return None


def are_filler(users: Codes, items: Codes) -> bool:
    """Whether several users' distinct pairs are all the same list."""
    n_users = len(np.unique(users))
    return n_users > 2 and n_users * len(np.unique(items)) == len(users)
