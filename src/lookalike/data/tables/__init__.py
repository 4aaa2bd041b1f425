"""Reading a data set from a CSV file or a workbook."""
