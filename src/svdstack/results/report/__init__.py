"""The HTML report of a run: one file, with no scripts and nothing to fetch."""
