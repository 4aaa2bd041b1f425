"""Scoring a run's model on its own split or on other data, auditing its labels, and comparing methods."""
