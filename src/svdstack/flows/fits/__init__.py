"""Fits as cached jobs, on this machine's threads or on Dask."""
