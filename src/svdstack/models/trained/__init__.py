"""What a fit leaves behind: arrays that predict, and that can take in a new user."""
