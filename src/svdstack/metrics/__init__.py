"""What a score is, and the best thing to submit for it."""
