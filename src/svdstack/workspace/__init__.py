"""The folders that runs write to, and the runs' records."""
