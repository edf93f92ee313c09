"""The form that every trained factor model takes: two tables of vectors, and biases."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from svdstack.features.columns import TIME
from svdstack.features.ids import Codes, known_or_last
from svdstack.features.ratings import Floats, Pairs, Ratings
from svdstack.features.tags import stored
from svdstack.features.times import TimeEffects
from svdstack.models.kernels.scoring import row_products
from svdstack.models.trained.embedding import Embedding
from svdstack.models.trained.fitted import Fitted
from svdstack.models.trained.fold_in import FoldIn
from svdstack.models.trained.links import Link, OrderedLink

Table = Embedding
"""Its name in the first release's pickles, which also look for the links here."""


@stored("Factors")
@dataclass(frozen=True, eq=False)
class Factors(Fitted):
    """link(b_u + b_i + z_u·q_i + time effects). Implicit sums are already inside the vectors."""

    users: Embedding
    items: Embedding
    link: Link | OrderedLink
    times: TimeEffects = field(default_factory=TimeEffects)

    def estimate(self, pairs: Pairs) -> Floats:
        return self.link(*self.scores(pairs))

    def scores(self, pairs: Pairs) -> tuple[Floats, Floats | None]:
        """What the link is given: the scores, and their variances if it needs them."""
        users, items = self.users, self.items
        u, i = known_or_last(pairs.users, len(users)), known_or_last(pairs.items, len(items))
        scores = row_products(users.vectors, u, items.vectors, i)
        scores += users.biases[u] + items.biases[i]
        if self.times.terms:
            scores += self.times.total(pairs)
        if users.variances is None or items.variances is None:
            return scores, None
        (user_noise, user_doubt), (item_noise, item_doubt) = (
            users.variances[u].T,
            items.variances[i].T,
        )
        return scores, user_noise * item_noise + (user_doubt + item_doubt)

    @property
    def columns_read(self) -> frozenset[str]:
        return frozenset([TIME] if self.times.terms else [])

    def similar(self, item: int) -> Floats:
        """The cosine of the factors. Short vectors, which rest on few ratings, count for less."""
        vectors = self.items.vectors[:-1]
        lengths = np.linalg.norm(vectors, axis=1)
        own = self.items.vectors[min(item, len(vectors))]
        return np.asarray(vectors @ own / (lengths + 0.5 * np.median(lengths) + 1e-9))

    def factors(self, users: Codes, items: Codes) -> tuple[Floats, Floats]:
        """A linear link is folded in, with its offset in the items' biases."""
        link = self.link if isinstance(self.link, Link) else Link(0.0, 1.0)

        def table(side: Embedding, codes: Codes, offset: float) -> Floats:
            rows = known_or_last(codes, len(side))
            columns = offset + link.slope * side.biases[rows], link.slope**0.5 * side.vectors[rows]
            return np.column_stack(columns)

        return table(self.users, users, 0.0), table(self.items, items, link.offset)

    def transposed(self) -> Self:
        """Only the items' x and y serve to fold users in, so the others are let go."""
        users = replace(self.items, looked=None, rated=None)
        return replace(self, users=users, items=self.users, times=self.times.transposed())

    def fold_in(self, new: Ratings, trained_on: Ratings) -> Self:
        fixed = FoldIn(self.items, self.link, self.times, self.scale, self.predict)
        return replace(self, users=fixed.update(self.users, new, trained_on))
