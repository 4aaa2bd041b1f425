"""Networks, of frozen stages and trainable ones that end in a head, and the encoder that runs them."""
