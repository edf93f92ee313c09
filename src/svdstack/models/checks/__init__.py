"""The shapes and ranges that each stored class must have, beyond what its annotations say."""
