"""The Prefect flows, their tasks, and the functions that start them."""
