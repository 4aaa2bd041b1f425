"""The `segment` commands."""
