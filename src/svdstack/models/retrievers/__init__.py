"""The models that retrieve items for a query, trained on interactions."""
