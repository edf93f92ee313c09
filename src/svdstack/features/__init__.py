"""Features for the trees, the stacker and the factor models."""
