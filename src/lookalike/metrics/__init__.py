"""The metrics of retrieval, clustering and masks, in NumPy."""
