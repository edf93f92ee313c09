"""The private Prefect server, and everything that talks to MLflow."""
