"""The models that rank items from interactions alone."""
