"""Checking a data set for duplicates, leaks, conflicting labels and files that are not proper images."""
