"""Folds and holdouts that resemble the test, and negative sampling."""
