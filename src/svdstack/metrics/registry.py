"""Every metric: its function, and its name on the command line."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from svdstack.errors import InputError, did_you_mean
from svdstack.metrics.metric import MAX_LENGTH, RMSE, Metric, Numbers

Weights = NDArray[np.number] | None
Hits = NDArray[np.bool_]
Counts = NDArray[np.intp]
Scores = NDArray[np.float64]


def mae(truth: Numbers, numbers: Numbers, sample_weight: Weights = None) -> float:
    return _sklearn("mean_absolute_error", truth, numbers, sample_weight=sample_weight)


def rmsle(truth: Numbers, numbers: Numbers) -> float:
    return _sklearn("root_mean_squared_log_error", truth, np.maximum(numbers, 0))


def accuracy(truth: Numbers, levels: Numbers, sample_weight: Weights = None) -> float:
    return _on_classes("accuracy_score", truth, levels, sample_weight=sample_weight)


def f1(truth: Numbers, levels: Numbers, sample_weight: Weights = None) -> float:
    return _sklearn("f1_score", truth, levels, sample_weight=sample_weight, zero_division=0)


def macro_f1(truth: Numbers, levels: Numbers, sample_weight: Weights = None) -> float:
    return _on_classes("f1_score", truth, levels, sample_weight=sample_weight, average="macro")


def weighted_f1(truth: Numbers, levels: Numbers, sample_weight: Weights = None) -> float:
    return _on_classes("f1_score", truth, levels, sample_weight=sample_weight, average="weighted")


def qwk(truth: Numbers, levels: Numbers, sample_weight: Weights = None) -> float:
    """Quadratic weighted kappa as on Kaggle: the levels 1, 2 and 5 keep their distances."""
    both = np.array([truth, levels], np.float64)
    means = np.average(both, axis=1, weights=sample_weight)
    spread = np.average(np.square(both.T - means).sum(axis=1), weights=sample_weight)
    if not np.ptp(both):
        return 0.0  # All agreement is by chance.
    error = np.average(np.square(both[0] - both[1]), weights=sample_weight)
    return float(1 - error / (spread + (means[0] - means[1]) ** 2))


def auc(truth: Numbers, probabilities: Numbers) -> float:
    """The area under the ROC curve, or a half if the truth has only one class."""
    return _sklearn("roc_auc_score", truth, probabilities) if np.ptp(truth) else 0.5


def logloss(truth: Numbers, probabilities: Numbers) -> float:
    return _sklearn("log_loss", truth, probabilities, labels=[0, 1])


def _on_classes(name: str, truth: Numbers, levels: Numbers, **options: object) -> float:
    """A metric of classification. Levels are numbered first, since 3.5 is no valid class."""
    known = np.union1d(np.unique(truth), np.unique(levels))
    return _sklearn(name, np.searchsorted(known, truth), np.searchsorted(known, levels), **options)


def _sklearn(name: str, *arrays: NDArray[np.number], **options: object) -> float:
    from sklearn import metrics  # slow to import

    return float(getattr(metrics, name)(*arrays, **options))


# A metric of lists gets a row of hits for each user, and their numbers of positives.


def average_precision(hits: Hits, positives: Counts) -> Scores:
    """The sum of the precisions at the hits, over min(K, positives), as on Kaggle."""
    precisions = hits.cumsum(axis=1) / _ranks(hits)
    return np.asarray((precisions * hits).sum(axis=1) / np.minimum(positives, hits.shape[1]))


def ndcg(hits: Hits, positives: Counts) -> Scores:
    gains = 1 / np.log2(1 + _ranks(hits))
    best = gains.cumsum()[np.minimum(positives, len(gains)) - 1]
    return np.asarray((hits * gains).sum(axis=1) / best)


def recall(hits: Hits, positives: Counts) -> Scores:
    return np.asarray(hits.sum(axis=1) / positives)


def precision(hits: Hits, positives: Counts) -> Scores:
    return np.asarray(hits.mean(axis=1))


def hit(hits: Hits, positives: Counts) -> Scores:
    return np.asarray(hits.any(axis=1), np.float64)


def reciprocal_rank(hits: Hits, positives: Counts) -> Scores:
    return np.asarray((hits / _ranks(hits)).max(axis=1))


def gauc(hits: Hits, positives: Counts, sizes: Counts) -> Scores:
    """The share of a list's pairs of a positive and a negative in which the positive is first.

    A positive that the list lacks comes last. A list with no negative scores NaN.
    """
    negatives = sizes - hits.sum(axis=1)
    below = (negatives[:, None] - (~hits).cumsum(axis=1)) * hits
    return np.asarray(below.sum(axis=1) / positives / np.where(negatives, negatives, np.nan))


def _ranks(hits: Hits) -> Counts:
    return np.arange(1, hits.shape[1] + 1)


METRICS: dict[str, Metric] = {
    metric.name: metric
    for metric in (
        RMSE,
        Metric("mae", mae, label="MAE"),
        Metric("rmsle", rmsle, submits="mean", scale="log1p", label="RMSLE"),
        Metric("accuracy", accuracy, True, "level"),
        Metric("f1", f1, True, "level", label="F1", two_levels=True),
        Metric("macro-f1", macro_f1, True, "level", label="macro F1"),
        Metric("weighted-f1", weighted_f1, True, "level", label="weighted F1"),
        Metric("qwk", qwk, True, "level", label="QWK"),
        Metric("auc", auc, True, "probability", label="AUC"),
        Metric("logloss", logloss, False, "probability", label="log loss"),
        Metric("gauc", gauc, True, "list", label="GAUC", length=MAX_LENGTH),
        Metric("map@K", average_precision, True, "list", label="MAP@K"),
        Metric("ndcg@K", ndcg, True, "list", label="NDCG@K"),
        Metric("recall@K", recall, True, "list", label="recall@K"),
        Metric("precision@K", precision, True, "list", label="precision@K"),
        Metric("hit@K", hit, True, "list", label="hit rate@K"),
        Metric("mrr@K", reciprocal_rank, True, "list", label="MRR@K"),
    )
}
"""A name that ends in `@K` stands for that metric at every length of list."""

_ALIASES = {"hr": "hit", "hitrate": "hit", "hits": "hit", "p": "precision", "ap": "map"}


def list_metric(family: str, length: int) -> Metric:
    """The metric `family@length`, such as `ndcg@10`."""
    metric, suffix = METRICS[f"{family}@K"], f"@{length}"
    return replace(
        metric, name=family + suffix, label=metric.label.replace("@K", suffix), length=length
    )


def find_metric(name: str) -> Metric:
    """The metric of this name. Case and punctuation are ignored: `log_loss` is `logloss`."""

    def plain(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    for known, metric in METRICS.items():
        if plain(known) == plain(name) and not known.endswith("@K"):
            return metric
    family, length = re.split(r"(?i)@|[_ -]at[_ -]|(?=[0-9])|$", name, maxsplit=1)
    family = _ALIASES.get(plain(family), plain(family))
    if f"{family}@K" in METRICS:
        if not re.fullmatch(r"[0-9]{1,9}", length.strip()):
            raise InputError(f"The metric {name!r} needs the length of a list, as in {family}@10.")
        return list_metric(family, int(length))
    close = [known.replace("@K", f"@{length or 10}") for known in METRICS]
    raise InputError(
        f"There is no metric {name!r}.{did_you_mean(name.lower(), close)} "
        f"The metrics are {', '.join(METRICS)}."
    )
