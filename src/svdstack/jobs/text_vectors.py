"""Giving a competition's texts their vectors. Each text is encoded once in a workspace."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from svdstack.arrays import Floats
from svdstack.data import archive
from svdstack.data.columns import Column
from svdstack.data.digests import digest_of
from svdstack.data.interactions import Pairs, SideFeatures
from svdstack.data.text_model import TextEncoder
from svdstack.errors import InputError, counted
from svdstack.features.tfidf import hashes_of_texts
from svdstack.io.competition import Competition
from svdstack.jobs.progress import Progress
from svdstack.storage.workspace import Workspace

_TEXTS_IN_A_FILE = 2_000  # at most so many are lost to an interruption
_TEXTS_IN_A_STEP = 100  # of the progress bar


def with_text_vectors(
    data: Competition, name: str, workspace: Workspace, progress: Progress, n_threads: int
) -> Competition:
    """The competition with this model's vectors in each text column of its rows and side tables."""
    sides = data.user_features, data.item_features
    columns = [c for p in (data.ratings.pairs, data.test) if p for c in p.context.values()]
    columns += [column for side in sides if side for column in side.columns]
    texts = {text for c in columns if c.kind == "text" for text in c.labels.categories}
    if not texts:
        raise InputError(
            "--text-model needs a column of text, in the context or in a side table, and there is "
            "none. `svdstack inspect` shows how each column is read."
        )
    encoder = TextEncoder(name, download=True)
    vectors = _cached_vectors(texts, encoder, workspace, progress, n_threads)

    def encoded(column: Column) -> Column:
        if column.kind != "text":
            return column
        table = np.array([vectors[text] for text in column.labels.categories], np.float32)
        shape = len(table), len(encoder.model.sample)
        return replace(column, vectors=table.reshape(shape), text_model=encoder.model)

    def rows(pairs: Pairs) -> Pairs:
        return replace(pairs, context={name: encoded(c) for name, c in pairs.context.items()})

    def table(side: SideFeatures | None) -> SideFeatures | None:
        return side and replace(side, columns=tuple(map(encoded, side.columns)))

    return replace(
        data,
        ratings=replace(data.ratings, pairs=rows(data.ratings.pairs)),
        test=data.test and rows(data.test),
        user_features=table(data.user_features),
        item_features=table(data.item_features),
    )


def _cached_vectors(
    texts: Iterable[str],
    encoder: TextEncoder,
    workspace: Workspace,
    progress: Progress,
    n_threads: int,
) -> Mapping[str, Floats]:
    """The files are named as cached fits are, so `svdstack cache` counts and clears them."""
    texts = sorted(texts)
    by_hash = dict(zip(hashes_of_texts(texts).tolist(), texts, strict=True))
    model, folder = encoder.model, workspace.caches[0]
    key, found = digest_of(model.name, model.sample, encoder.max_tokens), dict[str, Floats]()
    for path in sorted(folder.glob(f"{key}*.fit")):
        with suppress(InputError):  # What a damaged file held is encoded again.
            hashes, table = archive.read(path)
            kept = zip(hashes.tolist(), table, strict=True)
            found |= {by_hash[one]: vector for one, vector in kept if one in by_hash}
    missing = [text for text in texts if text not in found]
    progress.note(
        f"{model.name}: vectors of {len(model.sample):,} numbers for "
        f"{counted(len(texts), 'distinct text')}, {len(found):,} of them from the cache"
    )
    if missing:
        progress.stage("Encoding", len(missing), "text")
    for start in range(0, len(missing), _TEXTS_IN_A_FILE):
        some, parts = missing[start : start + _TEXTS_IN_A_FILE], []
        for first in range(0, len(some), _TEXTS_IN_A_STEP):
            parts.append(encoder.encode(some[first : first + _TEXTS_IN_A_STEP], n_threads))
            progress.advance(len(parts[-1]))
        hashes, table = hashes_of_texts(some), np.vstack(parts)
        archive.write(folder / f"{key}{digest_of(hashes)}.fit", (hashes, table))
        found |= zip(some, table, strict=True)
    return found
