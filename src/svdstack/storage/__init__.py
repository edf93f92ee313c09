"""The model file, the workspace and the runs' records."""
