"""The figures of retrieval, clustering and masks, in NumPy."""
