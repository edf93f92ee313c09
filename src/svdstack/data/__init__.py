"""The types that hold data in memory, and the archive format that stores them."""
