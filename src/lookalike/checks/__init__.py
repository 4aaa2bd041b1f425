"""What is wrong with a data set: duplicates, leaks and conflicting labels."""
