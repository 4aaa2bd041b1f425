"""Retrieval and clustering figures, in NumPy."""
