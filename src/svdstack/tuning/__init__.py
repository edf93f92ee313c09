"""Optuna's studies, and spending a time limit."""
