"""Training a model: reading the data, running the training loop, and writing checkpoints and the finished run."""
