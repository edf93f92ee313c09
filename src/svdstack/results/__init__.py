"""Using finished runs: the leaderboard, comparisons, the report and model files."""
