"""What the names in a header mean."""

import re
from collections.abc import Iterable

_USER = (
    "user|usr|customer|cust|reviewer|member|profile|person|visitor|reader|student|client|account"
)
_ITEM = (
    "item|movie|film|book|product|song|track|artist|anime|game|joke|business|paper|recipe|beer"
    "|show|video|article|course|hotel|restaurant|place|app"
)
_ID = "(?:id|idx|index|no|nr|num|number|key|code)"
_ANY_USER, _ANY_ITEM = f"(?:(?:{_USER}){_ID}?|[us]id)", f"(?:(?:{_ITEM}){_ID}?|[ipm]id)"

# For each meaning, its names from the surest to the least sure.
_NAMES = {
    "user": (f"(?:{_USER}){_ID}|uid", _USER, "sid|u|users|username|row"),
    "item": (f"(?:{_ITEM}){_ID}|iid|asin|isbn", _ITEM, "pid|mid|i|items|movies|parentasin|col"),
    "user_item": (f"{_ANY_USER}{_ANY_ITEM}{_ID}?",),
    "item_user": (f"{_ANY_ITEM}{_ANY_USER}{_ID}?",),
    "prediction": ("pred|predictions?|predicted(?:ratings?|scores?)?|oof|yhat|ypred|est",),
    "rating": (
        "ratings?",
        f"(?:{_USER}|{_ITEM}|review|star|true)(?:rating|score)|scores?|stars?|overall|rate|grade",
        "value|target|label|expected|vote|r|y|ratings?(?:\\d+|stars|value|outof\\d+)",
    ),
    "time": (
        "timestamp|unix(?:review)?time",
        "time|ts|datetime",
        "date|(?:rating|review)(?:date|time)|(?:rated|created)(?:at|on)?|daterated|day|t|tdat",
    ),
    "id": ("id", "(?:row|pair|test|sample|rating)id"),
    "fold": ("k?fold(?:id)?",),
}
_PATTERNS = [
    (meaning, doubt, re.compile(names))
    for meaning, tiers in _NAMES.items()
    for doubt, names in enumerate(tiers)
]
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")


def plain(name: str) -> str:
    """`User-ID`, `user_id` and `userId` are one name. So is RecBole's `user_id:token`."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.casefold())


def is_index_name(name: str) -> bool:
    """What pandas, R and spreadsheets call a column of row numbers."""
    return (
        re.fullmatch(r"|unnamed\d+|index|level0|row(num|number|no|name)", plain(name)) is not None
    )


def is_id_name(name: str) -> bool:
    """`question_id` and `questionId` name ids of some kind, and `paid` does not."""
    return re.search(r"(?i:[\W_]id)$|[a-z]I[dD]$", name.removesuffix(":token")) is not None


def is_list_name(name: str) -> bool:
    """What a column with several items in each cell is called."""
    items = f"(?:(?:{_ITEM}){_ID}?(?:s|list|seq)|recs|recommendations?|history|sequence|basket)"
    return re.fullmatch(f"(?:recommended|predicted|top)?{items}", plain(name)) is not None


def is_count_name(name: str) -> bool:
    """What the strength of an interaction is called, or of a feature."""
    events = "(?:play|click|view|listen|purchase|visit|order|interaction|event)"
    counts = f"data|weight|confidence|cnt|qty|quantity|freq|frequency|{events}?count|n?{events}s"
    return re.fullmatch(counts, plain(name)) is not None


def rank_column(header: Iterable[str]) -> int | None:
    """Where a row's place in its user's list stands."""
    names = ("rank", "ranking", "position", "pos")
    return next((at for at, name in enumerate(header) if plain(name) in names), None)


def meaning_of(name: str) -> tuple[str, int] | None:
    """What a column of this name holds, and a rank: of two such columns the lower one wins."""
    key = plain(name)
    return next(((what, doubt) for what, doubt, names in _PATTERNS if names.fullmatch(key)), None)


def count_meanings(row: Iterable[str]) -> int:
    return len({found[0] for name in row if (found := meaning_of(name))})


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def meant_by(name: object) -> str:
    """The meaning alone, or an empty text."""
    return (meaning_of(str(name)) or ("",))[0]
