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
_SESSION = "(?:session|playlist)"
_ID = "(?:id|idx|index|no|nr|num|number|key|code)"
_ANY_USER, _ANY_ITEM = f"(?:(?:{_USER}){_ID}?|[us]id)", f"(?:(?:{_ITEM}){_ID}?|[ipm]id)"

# For each meaning, its names from the surest to the least sure.
_NAMES = {
    "user": (f"(?:{_USER}){_ID}|uid", _USER, f"sid|u|users|username|row|{_SESSION}{_ID}?"),
    "item": (
        f"(?:{_ITEM})s?{_ID}|iid|asin|isbn",
        _ITEM,
        "pid|mid|aid|i|items|movies|parentasin|col",
    ),
    "user_item": (f"{_ANY_USER}{_ANY_ITEM}{_ID}?",),
    "item_user": (f"{_ANY_ITEM}{_ANY_USER}{_ID}?",),
    "prediction": (
        "pred|predictions?|predicted(?:ratings?|scores?)?|oof|yhat|ypred|est|proba|probability",
    ),
    "rating": (
        "ratings?",
        f"(?:{_USER}|{_ITEM}|review|star|true)(?:rating|score)|scores?|stars?|overall|rate|grade",
        "value|target|label|expected|vote|relevance|rel|r|y|ratings?(?:\\d+|stars|value|outof\\d+)",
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
    """A name without case, punctuation or a RecBole suffix: `User-ID` becomes `userid`."""
    return re.sub(r":(token|float)(_seq)?$|[\W_]", "", name.casefold())


def is_index_name(name: str) -> bool:
    """Whether it is what pandas, R or a spreadsheet calls a column of row numbers."""
    return (
        re.fullmatch(r"|unnamed\d+|index|level0|row(num|number|no|name)", plain(name)) is not None
    )


def are_placeholders(header: Iterable[str]) -> bool:
    """Whether a program numbered columns that had no names, as `0`, `V1` or `column_1`."""
    names = (plain(name) for name in header if not is_index_name(name))
    return all(re.fullmatch(r"(v|x|c|f|col|column|var|field)?\d+", name) for name in names)


def is_id_name(name: str) -> bool:
    """Whether it ends in the word "id", as `question_id` and `questionId` do, but not `paid`."""
    return re.search(r"(?i:[\W_]id)$|[a-z]I[dD]$", name.removesuffix(":token")) is not None


def is_list_name(name: str) -> bool:
    """Whether it suggests several items in each cell, as `item_list` does."""
    items = (
        f"(?:(?:{_ITEM}){_ID}?(?:s|list|seq)|recs|recommendations?|history|sequence|basket|labels)"
    )
    return re.fullmatch(f"(?:recommended|predicted|top)?{items}", plain(name)) is not None


def is_count_name(name: str) -> bool:
    """Whether it suggests the strength of an interaction, as `play_count` does."""
    events = "(?:play|click|view|listen|purchase|visit|order|interaction|event)"
    counts = f"data|weight|confidence|cnt|qty|quantity|freq|frequency|{events}?count|n?{events}s"
    return re.fullmatch(counts, plain(name)) is not None


def is_label_name(name: str) -> bool:
    """Whether it suggests a binary label, as `clicked` does."""
    verbs = (
        "click|buy|bought|purchas|lik|view|watch|listen|play|read|order|book|visit|interact|conver"
        "|interest|relevan|positive|accept|appl|select|chose|install|download|engag|respon|follow"
    )
    endings = "e|ed|d|n|t|ted|se|sion|ion|ement|y|ied"
    labels = (
        f"(?:is|has|was|did)?(?:(?:{verbs})(?:{endings})?|outcome|feedback|truth)(?:flag|label)?"
    )
    return re.fullmatch(labels, plain(name)) is not None


def is_time_name(name: str) -> bool:
    """Whether it suggests an event's time, as `viewedAt` does and `release_date` does not."""
    describes = re.search("releas|birth|publi|regist|join|signup|expir", plain(name))
    return not describes and bool(
        re.search(
            r"(?i:time|stamp|epoch|(?<!candi)date|(^|[\W_])(at|on|dt|ts|utc)$)|[a-z]At$", name
        )
    )


def is_event_name(name: str) -> bool:
    """Whether it suggests kinds of event, as `behavior_type` does."""
    events = "event|behaviou?r|action|interaction|activity"
    return re.fullmatch(f"(?:{events})(?:type|kind|name)?|btag|type", plain(name)) is not None


def is_event_word(text: str) -> bool:
    """Whether it is what logs call a kind of event, as `add_to_cart` is."""
    words = "pv|views?|viewed|clicks?|cart|basket|buy|purchase|orders?|transaction|fav|wishlist"
    return re.search(f"(?:{words})(?:s|e?d|ou?rite)?$", plain(text)) is not None


def is_title_name(name: str) -> bool:
    """Whether it suggests an item's own title, as `product_name` does and `brand_name` does not."""
    return re.fullmatch(f"(?:{_ITEM}|prod)?(?:title|name)", plain(name)) is not None


def is_rank_name(name: str) -> bool:
    return plain(name) in ("rank", "ranking", "position", "pos")


def meaning_of(name: str) -> tuple[str, int] | None:
    """The role that a name suggests, and how doubtful that is. The less doubtful column wins."""
    key = plain(name)
    found = next(((what, doubt) for what, doubt, names in _PATTERNS if names.fullmatch(key)), None)
    # A field of a nested record, such as `events.item`.
    if not found and "." in name and (found := meaning_of(name.rpartition(".")[2])):
        return None if found[0] == "id" else (found[0], found[1] + 3)
    return found


def count_meanings(row: Iterable[str]) -> int:
    """How many different roles these names suggest."""
    return len({found[0] for name in row if (found := meaning_of(name))})


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def meant_by(name: object) -> str:
    """The role that a name suggests, or ""."""
    return (meaning_of(str(name)) or ("",))[0]
