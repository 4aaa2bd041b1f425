"""Predicting from embeddings, in NumPy: probabilities, the differential, and the frames that show a class."""
