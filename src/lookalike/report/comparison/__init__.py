"""The page and files of `compare`."""
