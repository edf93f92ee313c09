"""The steps of a flow: prepare, tune, train, stack and submit."""
