"""Reading a data set from a folder or a table, with its cases, labels, groups and splits, and drawing batches."""
