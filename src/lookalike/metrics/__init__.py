"""The metrics of retrieval, clustering, predictions and masks, with their confidence intervals, in NumPy."""
