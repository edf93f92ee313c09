"""Which column holds what, in every table: from the flags first, then names, then values."""
