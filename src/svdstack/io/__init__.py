"""The organiser's files in, and submissions out."""
