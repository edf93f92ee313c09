"""A run's settings: their one checked form, the presets, and competition.toml."""
