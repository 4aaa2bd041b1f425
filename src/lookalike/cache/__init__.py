"""The disk cache of reduced images and thumbnails, which saves decoding each image file more than once."""
