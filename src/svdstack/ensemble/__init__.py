"""The ensemble and its parts: retrieval, the ridge stacker and the output."""
