"""From an image file to its pixels."""
