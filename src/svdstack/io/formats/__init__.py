"""Each format makes rows of Arrow columns, and knows nothing of what they mean."""
