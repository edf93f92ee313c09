"""A run's settings, its presets, and competition.toml."""
