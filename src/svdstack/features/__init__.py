"""Ratings in memory: reading files, ids, splits, implicit sets and synthetic data."""
