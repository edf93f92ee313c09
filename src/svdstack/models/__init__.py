"""The models: each with its settings, its trainer, its fitted arrays and their checks."""
