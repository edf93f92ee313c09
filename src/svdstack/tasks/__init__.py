"""A task and its parts. With `io`, the only place that asks which kind of task it is."""
