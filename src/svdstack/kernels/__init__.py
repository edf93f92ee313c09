"""Numba kernels: free functions over arrays, which release the GIL."""
