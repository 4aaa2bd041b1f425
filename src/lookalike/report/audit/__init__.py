"""The page and tables of `audit`."""
