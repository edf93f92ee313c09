"""Estimators, their kernels and search spaces, the stacker and the saved-model file."""
