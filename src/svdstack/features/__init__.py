"""Ratings in memory, folds, and features made from them."""
