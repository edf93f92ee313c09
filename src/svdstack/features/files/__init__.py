"""A competition's files: reading them as they come, and writing and scoring submissions."""
