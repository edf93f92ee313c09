"""Every metric, by its name on the command line."""

from svdstack.metrics.metric import RMSE, Metric

METRICS: dict[str, Metric] = {metric.name: metric for metric in (RMSE,)}
