"""Scoring masks, and comparing their sources."""
