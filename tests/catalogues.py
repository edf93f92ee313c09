"""A catalogue whose items' topics show in their titles and vectors, and users who keep to one."""

import numpy as np
import pandas as pd

N_TOPICS, N_OLD, N_ITEMS = 4, 80, 120
_WORDS = [
    ["galaxy", "comet", "orbit", "nebula", "telescope", "planet"],
    ["pasta", "garlic", "oven", "sauce", "pepper", "butter"],
    ["violin", "chord", "opera", "rhythm", "tenor", "sonata"],
    ["goal", "referee", "league", "striker", "stadium", "penalty"],
]
VOCABULARY = [word for words in _WORDS for word in words]


def catalogue():
    """Rows of user and item, and the items with `title` and `emb`. No row has those from N_OLD up.

    The topic of a user or an item is its id modulo N_TOPICS.
    """
    rng, topics = np.random.default_rng(0), np.arange(N_ITEMS) % N_TOPICS
    vectors = rng.normal(size=(N_TOPICS, 12))[topics] + rng.normal(0, 0.4, (N_ITEMS, 12))
    titles = [f"{' '.join(rng.choice(_WORDS[t], 3))} no{n}" for n, t in enumerate(topics)]
    items = pd.DataFrame({"item": range(N_ITEMS), "title": titles, "emb": [*vectors.round(3)]})
    rows = [
        (user, item)
        for user in range(60)
        for item in rng.choice(np.arange(user % N_TOPICS, N_OLD, N_TOPICS), 8, replace=False)
    ]
    return pd.DataFrame(rows, columns=["user", "item"]), items


def share_on_topic(lists):
    return np.mean(lists["user"].astype(int) % N_TOPICS == lists["item"].astype(int) % N_TOPICS)
