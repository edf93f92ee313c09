"""Turning any source into columns of text."""
