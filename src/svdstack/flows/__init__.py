"""Prefect flows and tasks, tuning, tracking and the workspace."""
