"""A few users' histories, lists and answers, in the words of the competition's files."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from svdstack.arrays import Codes, Submitted
from svdstack.tasks.diagnostics import examples
from svdstack.tasks.holdout import Holdout

MOST_ITEMS, _LONGEST_TITLE = 10, 80


class Item(NamedTuple):
    id: str
    title: str
    is_hit: bool


class Items(NamedTuple):
    shown: list[Item]
    n_more: int


class UserExample(NamedTuple):
    user: str
    score: float
    columns: dict[str, Items]


def user_examples(holdout: Holdout, submitted: Submitted) -> list[UserExample]:
    data, found = holdout.split.competition, []
    chosen = examples(holdout, submitted)

    def items(codes: Codes, hits: Codes) -> Items:
        shown = [
            Item(data.items.labels[code], _title(data.item_titles, code), code in hits)
            for code in codes[:MOST_ITEMS].tolist()
        ]
        return Items(shown, len(codes) - len(shown))

    for one in chosen:
        hits = np.intersect1d(one.listed[:MOST_ITEMS], one.answers)
        hits_first = one.answers[np.argsort(~np.isin(one.answers, hits), kind="stable")]
        columns = {
            "history": items(one.history, hits[:0]),
            "list": items(one.listed, hits),
            "answers": items(hits_first, hits),
        }
        found.append(UserExample(data.users.labels[one.user], one.score, columns))
    return found


def _title(titles: pd.Categorical | None, code: int) -> str:
    title = titles[code] if titles is not None and code < len(titles) else None
    if not isinstance(title, str):
        return ""
    return title if len(title) <= _LONGEST_TITLE else title[: _LONGEST_TITLE - 1] + "…"
