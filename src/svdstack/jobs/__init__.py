"""A fit as a cached job, on threads or on Dask."""
