"""The tables, plots and HTML pages in which results are reported."""
