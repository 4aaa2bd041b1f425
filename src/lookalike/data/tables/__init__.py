"""From a CSV file or a workbook to a data set."""
