"""The workspace, and what runs leave in it."""
