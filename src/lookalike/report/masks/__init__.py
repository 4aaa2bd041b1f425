"""The pages of the `segment` commands."""
