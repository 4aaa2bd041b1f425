"""Using a model: from pixels to embeddings, in NumPy. Nothing here imports PyTorch."""
