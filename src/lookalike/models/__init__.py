"""Networks: a frozen front, and a trained rest that ends in a head."""
