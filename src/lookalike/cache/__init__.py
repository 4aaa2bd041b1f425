"""What is made of each image file once, and kept on disk."""
