"""The PyTorch side of a model: frozen stages, trainable stages that end in a head, and the encoder that runs them."""
