"""Every metric, by its name on the command line. scikit-learn is imported when one is used."""

import re
from typing import Any

import numpy as np

from svdstack.errors import InputError, did_you_mean
from svdstack.metrics.lists import LIST_METRICS, list_metric
from svdstack.metrics.metric import RMSE, Metric


def _sklearn(name: str, *arrays: Any, **options: Any) -> float:
    from sklearn import metrics

    return float(getattr(metrics, name)(*arrays, **options))


def _on_classes(name: str, truth: Any, levels: Any, **options: Any) -> float:
    """scikit-learn would not take 3.5 for a class, so the levels are numbered."""
    known = np.union1d(np.unique(truth), np.unique(levels))
    return _sklearn(name, np.searchsorted(known, truth), np.searchsorted(known, levels), **options)


def mae(truth: Any, numbers: Any, sample_weight: Any = None) -> float:
    return _sklearn("mean_absolute_error", truth, numbers, sample_weight=sample_weight)


def rmsle(truth: Any, numbers: Any) -> float:
    return _sklearn("root_mean_squared_log_error", truth, np.maximum(numbers, 0))


def accuracy(truth: Any, levels: Any, sample_weight: Any = None) -> float:
    return _on_classes("accuracy_score", truth, levels, sample_weight=sample_weight)


def f1(truth: Any, levels: Any, sample_weight: Any = None) -> float:
    return _sklearn("f1_score", truth, levels, sample_weight=sample_weight, zero_division=0)


def macro_f1(truth: Any, levels: Any, sample_weight: Any = None) -> float:
    return _on_classes("f1_score", truth, levels, sample_weight=sample_weight, average="macro")


def weighted_f1(truth: Any, levels: Any, sample_weight: Any = None) -> float:
    return _on_classes("f1_score", truth, levels, sample_weight=sample_weight, average="weighted")


def qwk(truth: Any, levels: Any, sample_weight: Any = None) -> float:
    """As on Kaggle: the levels 1, 2 and 5 keep their distances, which scikit-learn's do not."""
    both = np.array([truth, levels], np.float64)
    means = np.average(both, axis=1, weights=sample_weight)
    spread = np.average(np.square(both.T - means).sum(axis=1), weights=sample_weight)
    if not np.ptp(both):
        return 0.0  # All agreement is by chance.
    error = np.average(np.square(both[0] - both[1]), weights=sample_weight)
    return float(1 - error / (spread + (means[0] - means[1]) ** 2))


def auc(truth: Any, probabilities: Any) -> float:
    """A half where the truth has one class, and so no pair to put in order."""
    return _sklearn("roc_auc_score", truth, probabilities) if np.ptp(truth) else 0.5


def logloss(truth: Any, probabilities: Any) -> float:
    return _sklearn("log_loss", truth, probabilities, labels=[0, 1])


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
    )
}

METRIC_NAMES = (*METRICS, *(f"{family}@K" for family in LIST_METRICS))
_ALSO_CALLED = {"hr": "hit", "hitrate": "hit", "hits": "hit", "p": "precision", "ap": "map"}


def find_metric(name: str) -> Metric:
    """Case and punctuation make no difference: `log_loss` is `logloss`."""

    def plain(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    for metric in METRICS.values():
        if plain(metric.name) == plain(name):
            return metric
    family, length = re.split(r"(?i)@|[_ -]at[_ -]|(?=[0-9])|$", name, maxsplit=1)
    family = _ALSO_CALLED.get(plain(family), plain(family))
    if family in LIST_METRICS:
        if not re.fullmatch(r"[0-9]{1,9}", length.strip()):
            raise InputError(f"The metric {name!r} needs the length of a list, as in {family}@10.")
        return list_metric(family, int(length))
    close = [*METRICS, *(f"{family}@{length or 10}" for family in LIST_METRICS)]
    raise InputError(
        f"There is no metric {name!r}.{did_you_mean(name.lower(), close)} "
        f"The metrics are {', '.join(METRIC_NAMES)}."
    )
