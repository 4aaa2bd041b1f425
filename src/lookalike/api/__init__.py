"""The public functions, and the model object."""
